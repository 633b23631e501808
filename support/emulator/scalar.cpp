// The instructions that a thread runs by itself: moves, conversions, arithmetic, loads and stores.
// Those marked .approx are exact here.
#include <cfloat>

#include "support/emulator/instruction.h"

namespace flash::emulated {
namespace {

// mov also packs {low, high} into one register, or unpacks them.
void move(Step& s) {
  const int parts = s.size(0) * s.size(1);
  const Type part = {Type::bits, s.type().bytes * s.type().count / std::max(parts, 1)};
  uint64_t whole = s.size(1) == 1 ? s.at(1) : 0;
  for (int i = 0; i < s.size(1); ++i) {
    whole |= uint64_t(part.integer(s.at(1, i))) << 8 * part.bytes * i;
  }
  if (s.size(0) == 1) return void(s.at(0) = whole);
  for (int i = 0; i < s.size(0); ++i) s.at(0, i) = part.integer(whole >> 8 * part.bytes * i);
}

void convert_address(Step& s) {
  s.at(0) = !s.has("shared") ? s.at(1)
            : s.has("to")    ? __cvta_generic_to_shared(s.address(1, /*is_shared=*/false))
                             : uintptr_t(s.address(1));
}

void convert(Step& s) {
  const Type to = s.type(0), from = s.type(1);
  if (!to.is_real() && !from.is_real()) return void(s.at(0) = to.integer(from.integer(s.at(1))));
  float x = from.is_real() ? from.real(s.at(1)) : float(from.integer(s.at(1)));
  if (s.has("rzi")) x = std::trunc(x);
  if (s.has("rni")) x = std::nearbyint(x);
  if (s.has("rmi")) x = std::floor(x);
  if (to.kind == Type::tf32) {  // .rna: ties go away from zero
    s.at(0) = std::isfinite(x) ? (s.word(1) + 0x1000) & 0xffffe000 : s.word(1);
  } else if (to.is_real()) {
    s.at(0) = to.count == 1 ? to.round(x) : to.round(x, 1) | to.round(from.real(s.at(2)));
  } else {
    if (to.bytes != 4) s.refuse("to that size");
    const double least = to.kind == Type::signed_integer ? -0x1p31 : 0;
    s.at(0) = std::isnan(x) ? 0 : int64_t(std::clamp<double>(x, least, least + 0x1p32 - 1));
  }
}

void calculate(Step& s) {
  const Opcode& opcode = *s.instruction->opcode;
  const Type type = s.type();
  const uint64_t a = s.at(1), b = s.operands() > 2 ? s.at(2) : 0,
                 c = s.operands() > 3 ? s.at(3) : 0;
  if (type.is_real() ? !opcode.real : !opcode.integer) s.refuse("for that type");
  if (!type.is_real()) {
    const Type result = {type.kind, s.has("wide") ? 2 * type.bytes : type.bytes};
    s.at(0) = result.integer(opcode.integer(type.integer(a), type.integer(b), result.integer(c)));
    return;
  }
  const auto flush = [&](float x) { return s.has("ftz") && std::fabs(x) < FLT_MIN ? 0 * x : x; };
  uint64_t result = 0;
  for (int i = 0; i < type.count; ++i) {
    const float x = opcode.real(flush(type.real(a, i)), type.real(b, i), type.real(c, i));
    result |= type.round(flush(x), i);
  }
  s.at(0) = result;
}

void compare(Step& s) {
  const Type type = s.type();
  if (s.size(0) > 1 || type.count > 1) s.refuse("with two results");
  const auto order = type.is_real() ? type.real(s.at(1)) <=> type.real(s.at(2))
                                    : type.integer(s.at(1)) <=> type.integer(s.at(2));
  s.at(0) = (order < 0 && (s.has("lt") || s.has("le") || s.has("ne"))) ||
            (order > 0 && (s.has("gt") || s.has("ge") || s.has("ne"))) ||
            (order == 0 && (s.has("eq") || s.has("le") || s.has("ge")));
}

// Each four bits of c pick one of the eight bytes of a and b, or its sign.
uint64_t permute(uint64_t a, uint64_t b, uint64_t c) {
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i, c >>= 4) {
    const uint64_t byte = (a | b << 32) >> 8 * (c & 7) & 0xff;
    result |= (c & 8 ? byte / 128 * 0xff : byte) << 8 * i;
  }
  return result;
}

// Any access with a scope, such as .relaxed or .acquire, is atomic.
template <bool is_store>
void load_or_store(Step& s) {
  const int data = is_store ? 1 : 0, bytes = s.type().bytes * s.type().count;
  char* address = s.address(1 - data);
  const bool is_atomic = s.has("relaxed") || s.has("acquire") || s.has("release") ||
                         (s.has("volatile") && !s.has("shared"));
  if (!is_store && is_atomic) {  // it may be polling
    this_thread().meeting = s.aligned();
    wait_for("a flag in memory");
  }
  const Access plain = s.has("shared") ? is_store ? Access::shared_write : Access::shared
                       : is_store      ? Access::global_write
                                       : Access::global_read;
  const Access strong = is_store ? Access::atomic : Access::polling_read;
  record(is_atomic ? strong : plain, address, size_t(bytes) * s.size(data), Origin{s.code});
  for (int i = 0; i < s.size(data); ++i) {
    uint64_t value = s.at(data, i);
    std::memcpy(is_store ? address + ptrdiff_t{i} * bytes : static_cast<void*>(&value),
                is_store ? static_cast<void*>(&value) : address + ptrdiff_t{i} * bytes, bytes);
    if (!is_store) s.at(data, i) = Type{s.type().kind, bytes}.integer(value);
  }
  order_through(address, s.has("release"), s.has("acquire"));
}

// red, and atom, which also returns the old value.
template <bool returns>
void add_atomically(Step& s) {
  const int bytes = s.type().bytes * s.type().count, terms = returns + 1;
  char* address = s.address(returns);
  record(Access::atomic, address, size_t(bytes) * s.size(terms), Origin{s.code});
  order_through(address, s.has("release") || s.has("acq_rel"),
                s.has("acquire") || s.has("acq_rel"));
  for (int i = 0; i < s.size(terms); ++i, address += bytes) {
    const uint64_t term = s.at(terms, i);
    if (returns) std::memcpy(&s.at(0, i), address, bytes);
    s.type().add_to(address, &term);
  }
  sm->idle_rounds = 0;
}

void ignore(Step& /*step*/) {}

#define REAL(x) \
  [](float a, [[maybe_unused]] float b, [[maybe_unused]] float c) -> float { return x; }
#define INTEGER(x) \
  [](uint64_t a, [[maybe_unused]] uint64_t b, [[maybe_unused]] uint64_t c) -> uint64_t { return x; }
constexpr const char* arithmetic = "TYPE rn ftz approx full lo wide ";
constexpr const char* memory =
    "TYPE global shared* v2 v4 nc weak volatile relaxed acquire release acq_rel cta gpu sys ca cg "
    "cs "
    "lu cv wb wt L1::* L2::* add noftz ";

constexpr Opcode scalar_table[] = {
    {"mov", "TYPE ", move},
    {"cvta", "to shared* global u32 u64 ", convert_address},
    {"cvt", "TYPE rn rna rzi rni rmi ", convert},
    {"add", arithmetic, calculate, REAL(a + b), INTEGER(a + b)},
    {"sub", arithmetic, calculate, REAL(a - b), INTEGER(a - b)},
    {"mul", arithmetic, calculate, REAL(a * b), INTEGER(a * b)},
    {"mad", arithmetic, calculate, REAL(std::fma(a, b, c)), INTEGER(a * b + c)},
    {"fma", arithmetic, calculate, REAL(std::fma(a, b, c))},
    {"div", arithmetic, calculate, REAL(a / b)},
    {"neg", arithmetic, calculate, REAL(-a), INTEGER(-a)},
    {"abs", arithmetic, calculate, REAL(std::fabs(a))},
    {"max", arithmetic, calculate, REAL(std::fmax(a, b)), INTEGER(std::max<int64_t>(a, b))},
    {"min", arithmetic, calculate, REAL(std::fmin(a, b)), INTEGER(std::min<int64_t>(a, b))},
    {"ex2", arithmetic, calculate, REAL(std::exp2(a))},
    {"lg2", arithmetic, calculate, REAL(std::log2(a))},
    {"rcp", arithmetic, calculate, REAL(1 / a)},
    {"sqrt", arithmetic, calculate, REAL(std::sqrt(a))},
    {"rsqrt", arithmetic, calculate, REAL(1 / std::sqrt(a))},
    {"tanh", arithmetic, calculate, REAL(std::tanh(a))},
    {"and", "TYPE ", calculate, nullptr, INTEGER(a & b)},
    {"or", "TYPE ", calculate, nullptr, INTEGER(a | b)},
    {"xor", "TYPE ", calculate, nullptr, INTEGER(a ^ b)},
    {"shl", "TYPE ", calculate, nullptr, INTEGER(b < 64 ? a << b : 0)},
    {"shr", "b16 b32 u16 u32 s16 s32 ", calculate, nullptr,
     INTEGER(int64_t(a) >> std::min<uint64_t>(b, 63))},
    {"prmt", "b32 ", calculate, nullptr, permute},
    {"setp", "TYPE eq ne lt le gt ge ", compare},
    {"selp", "TYPE ", [](Step& s) { s.at(0) = s.at(s.at(3) ? 1 : 2); }},
    {"bra", "uni ", [](Step& s) { s.next = s.at(0); }},
    {"ld", memory, load_or_store<false>},
    {"st", memory, load_or_store<true>},
    {"red", memory, add_atomically<false>},
    {"atom", memory, add_atomically<true>},
    {"prefetch", "* ", ignore},
    {"createpolicy", "* ", ignore},
    {"griddepcontrol", "* ", ignore},  // launches never overlap here
    {"cp.async.bulk.prefetch", "* ", ignore},
};

}  // namespace

constexpr std::span<const Opcode> scalar_opcodes = scalar_table;

void Type::add_to(char* sum, const void* term) const {
  uint64_t a = 0, b = 0, result = 0;
  std::memcpy(&a, sum, size_t(bytes) * count);
  std::memcpy(&b, term, size_t(bytes) * count);
  for (int i = 0; i < count; ++i) result |= is_real() ? round(real(a, i) + real(b, i), i) : a + b;
  std::memcpy(sum, &result, size_t(bytes) * count);
}

}  // namespace flash::emulated

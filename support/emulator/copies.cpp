// Asynchronous copies: cp.async, TMA, and the mbarriers that they report to.
//
// A cp.async lands when it is waited for. TMA moves its bytes at once, but for the monitor the copy
// goes on until a wait has seen it end, so any use of those bytes before then is a race.
#include "support/emulator/instruction.h"
#include "support/emulator/tensor_map.h"

namespace flash::emulated {
namespace {

constexpr Type element_types[] = {{Type::bits, 1}, {Type::bits, 2}, {Type::bits, 4},
                                  {Type::bits, 4}, {Type::f16, 2},  {Type::f32, 4},
                                  {Type::bf16, 2}};

// ---- cp.async

// After the size may come the number of bytes to read, or a predicate that says to read none.
void start_copy(Step& s) {
  AsyncCopy copy = {s.address(0), nullptr, int(s.word(2)), int(s.word(2)), s.code};
  if (s.operands() - s.has("L2::cache_hint") > 3) {
    copy.bytes_present = !s.instruction->has_predicate ? int(s.word(3)) : s.at(3) ? 0 : copy.bytes;
  }
  s.require(copy.bytes == 16 || (s.has("ca") && (copy.bytes == 4 || copy.bytes == 8)),
            "It copies 16 bytes, or with .ca also 4 or 8.");
  s.require(unsigned(copy.bytes_present) <= unsigned(copy.bytes), "It reads more than it copies.");
  const Origin origin = {s.code, Engine::copy_in_flight};
  record(Access::shared_write, copy.shared, copy.bytes, origin);
  if (copy.bytes_present > 0) {
    copy.global = s.address(1, /*is_shared=*/false);
    s.require(uintptr_t(copy.global) % copy.bytes == 0, "A misaligned address in global memory.");
    record(Access::global_read, copy.global, copy.bytes_present, origin);
  }
  std::memset(copy.shared, nan_byte, copy.bytes);
  this_thread().copies.push_back(copy);
}

void commit_copies(Step& /*step*/) {
  for (AsyncCopy& copy : this_thread().copies) ++copy.commits;
}

// Lands all of this thread's groups but the newest. It says nothing of other threads' copies.
void land_copies(int groups_in_flight) {
  std::erase_if(this_thread().copies, [&](const AsyncCopy& copy) {
    if (copy.commits <= groups_in_flight) return false;
    record(Access::shared_write, copy.shared, copy.bytes, {copy.code, Engine::landed_copy});
    std::memset(copy.shared, 0, copy.bytes);
    if (copy.global) std::memcpy(copy.shared, copy.global, copy.bytes_present);
    return true;
  });
}

// ---- mbarrier

void initialize(Step& s) {
  const int arrivals = int(s.word(1));
  s.require(arrivals > 0 && arrivals < 1 << 20,
            "The count of arrivals must be from 1 to 2^20 - 1.");
  record(Access::shared_write, s.address(0), sizeof(uint64_t), {s.code, Engine::mbarrier});
  sm->mbarriers[s.address(0)] = {arrivals, arrivals, sm->ordering.add_agent()};
}

Mbarrier& mbarrier_at(const Step& s, int operand, Engine engine = Engine::mbarrier) {
  const char* address = s.address(operand);
  const auto found = sm->mbarriers.find(address);
  s.require(
      found != sm->mbarriers.end(),
      "No mbarrier is there yet. One thread must run mbarrier.init, and then all must reach a "
      "__syncthreads().");
  record(Access::shared, address, sizeof(uint64_t), {s.code, engine});
  return found->second;
}

// A phase ends when all of its arrivals have come and all of its bytes have landed.
void update(const Step& s, Mbarrier& barrier, int arrivals, int64_t bytes) {
  if (arrivals > 0) sm->ordering.release(barrier.arrived, this_lane_bit());
  barrier.pending -= arrivals;
  barrier.bytes += bytes;
  s.require(barrier.pending >= 0,
            "There are more arrivals than the mbarrier expects, while its phase still waits for "
            "bytes. A wait is missing, or a count is wrong.");
  if (barrier.pending > 0 || barrier.bytes != 0) return;
  sm->ordering.complete(barrier.arrived, barrier.agent, now++);
  barrier.completed = barrier.arrived;
  barrier.pending = barrier.arrivals;
  ++barrier.phase;
  wake_all();
}

void arrive(Step& s) {
  Mbarrier& barrier = mbarrier_at(s, 1);
  const uint32_t last = s.operands() > 2 ? s.word(2) : 1;
  s.at(0) = barrier.phase;
  s.has("expect_tx") ? update(s, barrier, 1, last) : update(s, barrier, int(last), 0);
}

void arrive_after_copies(Step& s) {
  land_copies(-1);
  Mbarrier& barrier = mbarrier_at(s, 0);
  barrier.pending += !s.has("noinc");
  update(s, barrier, 1, 0);
}

// A phase is named by its parity, or by what an arrival returned.
void try_wait(Step& s) {
  const Mbarrier& barrier = mbarrier_at(s, 1);
  s.require(!s.has("parity") || s.word(2) <= 1, "The parity must be 0 or 1.");
  const auto is_over = [&] { return (barrier.phase ^ s.at(2)) % 2 == 1; };
  this_thread().meeting = s.aligned();
  if (!is_over()) wait_for("an mbarrier", &barrier);
  const bool over = is_over();
  s.at(0) = over;
  if (!over) return;
  sm->ordering.acquire(barrier.completed, this_lane_bit());
  std::erase(sm->loading, &barrier);
}

// ---- TMA

// One instruction's copy, to shared memory or from it.
class BulkCopy {
 public:
  BulkCopy(const Step& s, int barrier_operand) : s_(s), adds_(s.has("add")) {
    if (s.instruction->name.find(".global") == std::string::npos) s.refuse("within shared memory");
    if (s.instruction->to_shared) {
      barrier_ = &mbarrier_at(s, barrier_operand, Engine::tma);
      if (std::ranges::count(sm->loading, barrier_) == 0) sm->loading.push_back(barrier_);
      return;
    }
    if (stores_.reader == 0) stores_.reader = sm->ordering.add_agent();
    if (stores_.writer == 0) stores_.writer = sm->ordering.add_agent();
    stores_.last_start = now;
    stores_.code = s.code;
  }

  // Only `present` bytes of a chunk lie in the tensor. The rest load as zeros, but are stored.
  void move_chunk(char* shared, char* global, int present, Type type) const {
    const auto by = [&](int agent) {
      return Origin{s_.code, Engine::tma, barrier_ ? barrier_->agent : agent};
    };
    record(barrier_ ? Access::shared_write : Access::shared, shared, chunk_bytes,
           by(stores_.reader));
    if (barrier_) std::memset(shared, 0, chunk_bytes);
    if (present == 0) return;
    if (!barrier_) present = chunk_bytes;
    const Access access = barrier_ ? Access::global_read
                          : adds_  ? Access::atomic
                                   : Access::global_write;
    record(access, global, present, by(stores_.writer));
    if (!adds_) std::memcpy(barrier_ ? shared : global, barrier_ ? global : shared, present);
    for (int i = 0; adds_ && i < present; i += type.bytes) type.add_to(global + i, shared + i);
  }

  void finish(int64_t bytes) const {
    if (barrier_) update(s_, *barrier_, 0, -bytes);
  }

 private:
  const Step& s_;
  bool adds_;
  Mbarrier* barrier_ = nullptr;
  BulkStores& stores_ = this_thread().stores;
};

void copy_bytes(Step& s) {
  const BulkCopy copy(s, 3);
  char *shared = s.address(!s.instruction->to_shared),
       *global = s.address(s.instruction->to_shared, /*is_shared=*/false);
  const uint32_t bytes = s.word(2);
  s.require((uintptr_t(shared) | uintptr_t(global) | bytes) % chunk_bytes == 0,
            "Both addresses and the size must be multiples of 16 bytes.");
  for (size_t i = 0; i < bytes; i += chunk_bytes)
    copy.move_chunk(shared + i, global + i, chunk_bytes, s.type());
  copy.finish(bytes);
}

CUtensorMap& map_at(const Step& s, int operand) {
  return *reinterpret_cast<CUtensorMap*>(s.at(operand));
}

// The box lies in shared memory row after row, and is then swizzled.
void copy_box(Step& s) {
  const int tensor = s.instruction->to_shared;  // the operand [map, {coordinates}]
  const CUtensorMap& map = map_at(s, tensor);
  s.require(!map.broken_rule, map.broken_rule);
  s.require(map.data && map.rank == s.size(tensor) - 1,
            "It needs a map from cuTensorMapEncodeTiled, and a coordinate for each of its axes.");
  const auto start = uint32_t(__cvta_generic_to_shared(s.address(1 - tensor)));
  const auto element = int64_t(map.strides[0]), row_bytes = map.box[0] * element;
  const auto corner = [&](int axis) { return int64_t{int(s.word(tensor, 1 + axis))}; };
  if (map.skips_elements || (map.swizzle_bytes > chunk_bytes && row_bytes < map.swizzle_bytes)) {
    s.refuse("with element strides, or with rows that are shorter than the swizzle");
  }
  s.require(start % 128 == 0, "The box must start at a multiple of 128 bytes in shared memory.");
  s.require(corner(0) * element % chunk_bytes == 0,
            "The box must start at a multiple of 16 bytes in its row.");
  int64_t rows = 1;
  for (int axis = 0; axis < map.rank; ++axis) {
    s.require(tensor == 1 || corner(axis) >= 0, "A store may not start at a negative coordinate.");
    rows *= axis == 0 ? 1 : map.box[axis];
  }
  const BulkCopy copy(s, 2);
  for (int64_t row = 0; row < rows; ++row) {
    int64_t offset = 0, length = int64_t(map.sizes[0]) * element;
    for (int64_t axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const int64_t index = corner(int(axis)) + rest % map.box[axis];
      if (uint64_t(index) >= map.sizes[axis]) length = 0;
      offset += index * int64_t(map.strides[axis]);
    }
    for (int64_t i = 0, byte = corner(0) * element; i < row_bytes;
         i += chunk_bytes, byte += chunk_bytes) {
      const int present = byte < 0 ? 0 : int(std::clamp<int64_t>(length - byte, 0, chunk_bytes));
      copy.move_chunk(swizzled(start + row * row_bytes + i, map.swizzle_bytes),
                      present ? map.data + offset + byte : nullptr, present,
                      element_types[map.type]);
    }
  }
  copy.finish(rows * row_bytes);
}

// With .read, it waits only until the stores have left shared memory.
void wait_for_stores(Step& s) {
  BulkStores& stores = this_thread().stores;
  if (stores.reader == 0 || stores.commits.size() <= s.word(0)) return;
  const uint32_t time = stores.commits[stores.commits.size() - 1 - s.word(0)];
  Clock done;
  stores.read_until = std::max(stores.read_until, time);
  sm->ordering.complete(done, stores.reader, time);
  if (!s.has("read")) sm->ordering.complete(done, stores.writer, time);
  sm->ordering.acquire(done, this_lane_bit());
}

void resize_axis(Step& s) {
  s.require(s.word(1) < 5, "A tensor has at most 5 axes.");
  map_at(s, 0).sizes[s.word(1)] = s.word(2);
}

constexpr const char* mbarrier =
    "shared* b64 expect_tx parity noinc release acquire relaxed cta cluster ";
constexpr const char* bulk =
    "TYPE 1d 2d 3d 4d 5d tile shared* global mbarrier::complete_tx::bytes bulk_group "
    "L2::cache_hint add noftz ";

constexpr Opcode copy_table[] = {
    {"cp.async", "ca cg shared* global L2::* ", start_copy},
    {"cp.async.commit_group", "", commit_copies},
    {"cp.async.wait_group", "", [](Step& s) { land_copies(int(s.word(0))); }},
    {"cp.async.wait_all", "", [](Step& /*step*/) { land_copies(-1); }},
    {"cp.async.mbarrier.arrive", mbarrier, arrive_after_copies},
    {"mbarrier.init", mbarrier, initialize},
    {"mbarrier.inval", mbarrier, [](Step& s) { mbarrier_at(s, 0); }},
    {"mbarrier.arrive", mbarrier, arrive},
    {"mbarrier.expect_tx", mbarrier, [](Step& s) { update(s, mbarrier_at(s, 0), 0, s.word(1)); }},
    {"mbarrier.try_wait", mbarrier, try_wait},
    {"mbarrier.test_wait", mbarrier, try_wait},
    {"cp.async.bulk", bulk, copy_bytes},
    {"cp.reduce.async.bulk", bulk, copy_bytes},
    {"cp.async.bulk.tensor", bulk, copy_box},
    {"cp.reduce.async.bulk.tensor", bulk, copy_box},
    {"cp.async.bulk.commit_group", "",
     [](Step& /*step*/) { this_thread().stores.commits.push_back(now++); }},
    {"cp.async.bulk.wait_group", "read ", wait_for_stores},
    {"tensormap.replace.tile.global_dim", "global b1024 b32 ", resize_axis},
};

}  // namespace

constexpr std::span<const Opcode> copy_opcodes = copy_table;

}  // namespace flash::emulated

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave /*interleave*/, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  const uint64_t element = flash::emulated::element_types[type].bytes;
  *map = {.data = static_cast<char*>(data),
          .rank = uint8_t(rank),
          .type = uint8_t(type),
          .swizzle_bytes = uint8_t(16 << swizzle)};
#define REQUIRE(condition, rule) \
  if (!(condition)) map->broken_rule = "cuTensorMapEncodeTiled had failed: " rule
  REQUIRE(rank >= 1 && rank <= 5, "a tensor has from 1 to 5 axes.");
  REQUIRE(uintptr_t(data) % 16 == 0, "the tensor must start at a multiple of 16 bytes.");
  for (size_t axis = 0; axis < rank && !map->broken_rule; ++axis) {
    map->sizes[axis] = sizes[axis];
    map->strides[axis] = axis == 0 ? element : strides[axis - 1];
    map->box[axis] = uint16_t(box[axis]);
    map->skips_elements |= element_strides[axis] != 1;
    REQUIRE(sizes[axis] - 1 < uint64_t{1} << 32, "each size must be from 1 to 2^32.");
    REQUIRE(box[axis] - 1 < 256, "each side of the box must be from 1 to 256.");
    REQUIRE(element_strides[axis] - 1 < 8, "each element stride must be from 1 to 8.");
    REQUIRE(axis == 0 || (map->strides[axis] % 16 == 0 && map->strides[axis] >> 40 == 0),
            "each stride must be a multiple of 16 bytes, and below 2^40.");
  }
  REQUIRE(map->box[0] * element % 16 == 0, "a row of the box must be a multiple of 16 bytes.");
  REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || map->box[0] * element <= map->swizzle_bytes,
          "a row of the box must be no longer than the swizzle.");
  return map->broken_rule ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

// Decodes the text of an asm statement, once, and runs it. The text may be a block of several
// instructions, with registers, predicates and labels of its own.
#include <cctype>

#include "support/emulator/instruction.h"

namespace flash::emulated {

// Registers are numbered: the statement's operands first, and then whatever else its text names.
struct Program {
  std::vector<Instruction> instructions;
  std::vector<uint64_t> first_values;  // of those others
  int lane_id = -1, warp_id = -1, thread_x = -1;
  std::string unknown;  // the first thing that could not be decoded
};

namespace {

using std::string;

// Words, such as `%3` and `ld.shared::cta.b32`, and single other characters.
std::vector<string> split(const char* text) {
  std::vector<string> tokens;
  while (*text) {
    const char* start = text;
    while (std::isalnum(*text & 0xff) || (*text && std::strchr("_$%.-=", *text)) ||
           (text[0] == ':' && (text[1] == ':' || (text > start && text[-1] == ':')))) {
      ++text;
    }
    if (text == start) text += std::strncmp(text, "//", 2) == 0 ? std::strcspn(text, "\n") : 1;
    if (*start != '/' && !std::isspace(*start & 0xff)) tokens.emplace_back(start, text);
  }
  return tokens;
}

int number(const char* digits) { return int(std::strtol(digits, nullptr, 10)); }

bool parse_type(const string& name, Type& type) {
  const std::pair<const char*, Type> reals[] = {
      {"f32", {Type::f32, 4}},      {"tf32", {Type::tf32, 4}}, {"f16", {Type::f16, 2}},
      {"f16x2", {Type::f16, 2, 2}}, {"bf16", {Type::bf16, 2}}, {"bf16x2", {Type::bf16, 2, 2}}};
  for (const auto& [known, meaning] : reals) {
    if (name == known) return type = meaning, true;
  }
  const int bits = name.empty() ? 0 : number(name.c_str() + 1);
  if (name != "pred" && (!std::strchr("bus", name[0]) || bits < 8 || bits > 64)) return false;
  type = {name[0] == 's' ? Type::signed_integer : Type::bits, bits == 0 ? 1 : bits / 8};
  return true;
}

bool allows(const Opcode& opcode, const string& modifier) {
  for (std::string_view rest = opcode.modifiers; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    if (word.ends_with('*') ? modifier.starts_with(word.substr(0, word.size() - 1))
                            : word == modifier) {
      return true;
    }
    rest.remove_prefix(word.size() + 1);
  }
  return false;
}

// Finds the opcode with the longest name that starts the instruction's, and reads its modifiers.
bool look_up(Instruction& in) {
  for (const auto& opcodes : {scalar_opcodes, warp_opcodes, copy_opcodes, matrix_opcodes}) {
    for (const Opcode& opcode : opcodes) {
      const bool matches = (in.name + '.').starts_with(string(opcode.name) + '.');
      if (matches && (!in.opcode || opcode.name.size() > in.opcode->name.size()))
        in.opcode = &opcode;
    }
  }
  if (!in.opcode) return false;
  in.to_shared = in.name.find(".shared") < in.name.find(".global");
  size_t types = 0;
  for (size_t dot = in.opcode->name.size(), end = 0; dot < in.name.size(); dot = end) {
    end = in.name.find('.', dot + 1);
    const string modifier = in.name.substr(dot + 1, end - dot - 1);
    in.modifiers |= Modifier::bit_of(modifier.starts_with("shared") ? "shared" : modifier);
    if (modifier[0] == 'm' && std::isdigit(modifier[1])) {
      in.n = number(&modifier[modifier.find('n') + 1]);
      in.k = number(&modifier[modifier.find('k') + 1]);
    }
    const bool is_type = types < in.types.size() && parse_type(modifier, in.types[types]);
    types += is_type;
    if (!allows(*in.opcode, modifier) && !(is_type && allows(*in.opcode, "TYPE"))) return false;
  }
  return true;
}

class Decoder {
 public:
  explicit Decoder(const Asm& statement)
      : tokens_(split(statement.text)), operands_(statement.operands) {
    while (at_ < tokens_.size()) read_statement();
    for (const auto& [name, slot] : slots_) {
      if (std::ranges::count(declared_, name) == 0) refuse("the PTX name " + name);
    }
    if (slots_.size() > Asm::spare_registers) refuse("room for so long a block of PTX");
  }
  Program program;

 private:
  void refuse(const string& what) {
    if (program.unknown.empty()) program.unknown = what;
  }
  string take() { return at_ < tokens_.size() ? tokens_[at_++] : ";"; }
  bool take(const char* token) {
    const bool found = at_ < tokens_.size() && tokens_[at_] == token;
    at_ += found;
    return found;
  }

  int slot_of(string name) {
    if (name.starts_with("%%")) name.erase(0, 1);
    if (name[0] == '%' && std::isdigit(name[1]) && number(&name[1]) < operands_) {
      return number(&name[1]);
    }
    const auto [entry, is_new] = slots_.emplace(name, operands_ + slots_.size());
    if (!is_new) return entry->second;
    uint64_t& value = program.first_values.emplace_back(std::strtoull(name.c_str(), nullptr, 0));
    const bool is_number = std::isdigit(name[name[0] == '-']) && !name.starts_with("0d");
    if (name.starts_with("0f") || name.starts_with("0F"))
      value = std::strtoul(&name[2], nullptr, 16);
    if (is_number && name.find('.') != string::npos)
      value = std::bit_cast<uint32_t>(std::stof(name));
    int* special = name == "%laneid"   ? &program.lane_id
                   : name == "%warpid" ? &program.warp_id
                   : name == "%tid.x"  ? &program.thread_x
                                       : nullptr;
    if (special) *special = entry->second;
    if (is_number || special || name == "_") declared_.push_back(name);
    return entry->second;
  }

  void read_statement() {
    if (take("{") || take("}") || take(";")) return;
    Instruction in = {};
    if (take("@")) {
      in.is_guard_negated = take("!");
      in.guard = slot_of(take());
    }
    in.name = take();
    if (take(":")) {  // a label is a constant: the number of the next instruction
      const int slot = slot_of(in.name) - operands_;
      if (slot >= 0) program.first_values[slot] = program.instructions.size();
      return declared_.push_back(in.name);
    }
    const bool declares = in.name.starts_with(".reg");
    if (!declares && !look_up(in)) refuse("the instruction " + in.name);
    int depth = 0;
    bool starts_operand = true, is_predicate = in.name.ends_with(".pred");
    for (string token = take(); token != ";"; token = take()) {
      depth += (token == "{" || token == "[") - (token == "}" || token == "]");
      starts_operand |= token == "," && depth == 0;
      if (std::strchr("{}[],+|", token[0])) continue;
      if (declares) {
        is_predicate |= token == ".pred";
        declared_.push_back(token);
        if (is_predicate) predicates_.push_back(token);
        continue;
      }
      in.has_predicate |= std::ranges::count(predicates_, token) > 0;
      if (std::exchange(starts_operand, false)) in.operands.emplace_back();
      in.operands.back().push_back(slot_of(token));
    }
    if (!declares) program.instructions.push_back(std::move(in));
  }

  std::vector<string> tokens_, declared_, predicates_;
  size_t at_ = 0;
  int operands_;
  std::map<string, int> slots_;
};

void lack(const string& what, const Meeting& place) {
  fault("The emulator does not have " + what + ", at " + describe(place),
        "docs/judge.md lists what it has.", /*unsupported=*/true);
}

[[gnu::noinline]] const Program* decode(Asm& statement) {
  auto mine = std::make_unique<const Program>(Decoder(statement).program);
  const Program* first = nullptr;  // another CPU thread may have been quicker
  return statement.program.compare_exchange_strong(first, mine.get()) ? mine.release() : first;
}

}  // namespace

void Asm::run(uint64_t* registers, Variable* variables, const void* return_address) {
  const Program* decoded = program.load(std::memory_order_acquire);
  if (!decoded) decoded = decode(*this);
  const void* code = static_cast<const char*>(return_address) - 1;
  Step step = {nullptr, registers, {variables, size_t(outputs)}, site, code};
  if (!decoded->unknown.empty()) lack(decoded->unknown, step.aligned());
  std::ranges::copy(decoded->first_values, registers + operands);
  if (decoded->lane_id >= 0) registers[decoded->lane_id] = this_lane();
  if (decoded->warp_id >= 0) registers[decoded->warp_id] = thread_in_block / lanes_per_warp;
  if (decoded->thread_x >= 0) registers[decoded->thread_x] = threadIdx.x;
  const Instruction* first = decoded->instructions.data();
  while (first + step.next != decoded->instructions.data() + decoded->instructions.size()) {
    const Instruction& in = *(step.instruction = first + step.next++);
    if (in.guard < 0 || (registers[in.guard] != 0) != in.is_guard_negated) in.opcode->run(step);
  }
  if (!sm->settings.observer || !step.records_outputs) return;
  for (const auto& [address, bytes] : step.variables)
    record(Access::global_write, address, bytes, Origin{code});
}

void Step::refuse(const char* form) const { lack(instruction->name + " " + form, aligned()); }

char* Step::address(int operand, bool is_shared) const {
  uint64_t sum = at(operand);
  for (int i = 1; i < size(operand); ++i) sum += at(operand, i);
  const bool is_offset = is_shared && (at(operand) >> 32 == 0 || int64_t(sum) < 0);
  return static_cast<char*>(is_offset ? __cvta_shared_to_generic(sum)
                                      : reinterpret_cast<void*>(sum));
}

}  // namespace flash::emulated

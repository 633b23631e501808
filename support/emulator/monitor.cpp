// A watched file is compiled with -fsanitize=thread, which makes every plain read and write call a
// hook with its address. The hooks are ours, not ThreadSanitizer's.
#include "support/emulator/monitor.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unwind.h>

#include <sstream>

#include "support/common/text.h"
#include "support/emulator/cuda.h"
#include "support/emulator/sm.h"

namespace flash::emulated {

const void** last_instruction = nullptr;

namespace {

constexpr size_t word_bytes = 4, default_shared_limit = 48 << 10;

// One access to some bytes of a word.
struct Stamp {
  const void* code;
  uint32_t time;
  uint16_t agent;
  Access access : 4;
  Engine engine : 4;
  uint8_t bytes;  // one bit each
};
// Threads run one after another. So we keep a word's last write, and the first and the last of the
// reads that nothing has yet put in order.
struct Word {
  Stamp write, reads[2];
  Stamp read_before_write;
};

// Each array has a slot of the address space to itself. So an address names its array at once, and
// still does when it is past the end.
constexpr size_t slot_bytes = 64 << 20, slot_count = 4096, slot_margin = slot_bytes / 4;
struct Region {
  enum Kind { input, global, shared, freed };
  const char* name;
  Kind kind;
  char* data;
  size_t bytes, element_bytes;
  Word* words;
  uint32_t last_launch = 0;
};
constinit char* arena = nullptr;
constinit Region regions[slot_count] = {};
constinit size_t region_count = 0;

size_t stamp_bytes(const Region& region) { return (region.bytes / word_bytes + 1) * sizeof(Word); }

Region& add_region(const char* name, Region::Kind kind, size_t bytes, size_t element_bytes) {
  const auto reserve = [](size_t size, int rights) {
    return mmap(nullptr, size, rights, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  };
  if (!arena) arena = static_cast<char*>(reserve(slot_count * slot_bytes, PROT_NONE));
  Region region = {name, kind, arena + region_count * slot_bytes + slot_margin, bytes,
                   element_bytes};
  region.words = static_cast<Word*>(reserve(stamp_bytes(region), PROT_READ | PROT_WRITE));
  if (arena == MAP_FAILED || region.words == MAP_FAILED || region_count == slot_count ||
      bytes > 2 * slot_margin || mprotect(region.data, bytes, PROT_READ | PROT_WRITE) != 0) {
    fault(concat("The emulator has no room for ", bytes, " bytes of ", name),
          "It allows 4096 allocations of up to 32 MB. Size scratch memory by heads, seq and dim.");
    throw std::bad_alloc();
  }
  std::memset(region.data, nan_byte, bytes);
  return regions[region_count++] = region;
}

Region* region_at(const void* address) {
  const size_t slot = (uintptr_t(address) - uintptr_t(arena)) / slot_bytes;
  return slot < region_count ? &regions[slot] : nullptr;
}

Region& dynamic_shared() {
  static Region& region = add_region("dynamic shared memory", Region::shared, most_shared_bytes, 1);
  return region;
}
std::map<const void*, size_t> allowed_dynamic_bytes;  // for each kernel, by cudaFuncSetAttribute

std::string describe(const Stamp& stamp, const std::string& what) {
  const std::string who = stamp.engine == Engine::tma     ? "TMA"
                          : stamp.engine == Engine::wgmma ? "a wgmma"
                                                          : concat("thread ", stamp.agent);
  const std::string line = source_line(stamp.code);
  return concat(who, is_write(stamp.access) ? " writes " : " reads ", what,
                line.empty() ? "" : " at ", line);
}

std::string element_at(const Region& region, const void* address) {
  const auto offset = double(static_cast<const char*>(address) - region.data);
  const auto element = int64_t(std::floor(offset / double(region.element_bytes)));
  return concat(region.element_bytes == 1 ? "byte " : "element ", element, " of ", region.name);
}

class Watcher final : public Observer {
 public:
  explicit Watcher(Monitor& monitor) : monitor(monitor) {}

  Monitor& monitor;
  std::string suspicion() const {
    if (!unwritten_region_) return "";
    return concat(
        "Shared memory starts as NaN, and ",
        describe(unwritten_read_,
                 concat("a part of ", unwritten_region_->name, " that nobody wrote")),
        returned_early_ ? ". Some threads had returned early, before loading their share." : ".");
  }

  bool on_launch(const LaunchShape& shape) override {
    launch_time_ = ++now;
    dynamic_shared().bytes = shape.shared_bytes;
    static_arrays_.clear();
    kernel_ = nullptr;
    return !monitor.fault;
  }

  void on_kernel(const void* code) override {
    kernel_ = _Unwind_FindEnclosingFunction(const_cast<void*>(code));
    check_shared_limits();
  }

  void on_block() override {
    block_time_ = now;
    for (const Region* array : static_arrays_) std::memset(array->data, nan_byte, array->bytes);
  }

  // A hook runs before its write. Only later can we excuse a write that changed nothing, as when
  // all of a warp's lanes store the same sum.
  void on_block_end() override { settle_races(); }
  void settle_races() {
    for (const Race& race : std::exchange(races_, {})) {
      if (value_of(*race.region, race.word) != race.value) report(race);
    }
  }

  void on_error(const Fault& fault) override {
    if (monitor.fault) return;
    monitor.fault = fault;
    if (monitor.on_fault) monitor.on_fault(fault);
  }

  char* declare_shared(const char* name, size_t bytes, size_t element_bytes) override {
    return (bytes == 0 ? dynamic_shared() : add_region(name, Region::shared, bytes, element_bytes))
        .data;
  }

  std::span<char> shared_array_at(const void* address) override {
    const Region* region = region_at(address);
    if (!region || region->kind != Region::shared) region = &dynamic_shared();
    return {region->data, region->bytes};
  }

  std::string line_of(const void* code) override { return source_line(code); }

  // Addresses outside every region are a thread's own variables, or its kernel's arguments.
  void on_access(Access access, const void* address, size_t bytes, Origin origin) override {
    Region* region = region_at(address);
    if (!region) return on_register(address, origin.code);
    const bool shared = region->kind == Region::shared;
    if (shared && access < Access::atomic)
      access = is_write(access) ? Access::shared_write : Access::shared;
    const size_t offset = static_cast<const char*>(address) - region->data;
    Stamp stamp = {origin.code, now, uint16_t(origin.agent), access, origin.engine, 0};
    if (!sm || region->kind == Region::freed || offset >= region->bytes ||
        offset + bytes > region->bytes || is_misaligned(access, address, bytes, origin) ||
        (region->kind == Region::input && is_write(access)) || shared < is_shared(access)) {
      return reject(*region, address, bytes, stamp);
    }
    if (!races_.empty() && (races_[0].later.agent != stamp.agent || races_[0].later.time != now)) {
      settle_races();
    }
    if (shared && region->last_launch != launch_time_) claim_shared(*region);
    if (monitor.spy && origin.engine != Engine::landed_copy) monitor.spy(access, address, bytes);
    if (sm->settings.counts) count(shared ? Access::shared : access, address, bytes, origin);
    if (region->kind == Region::input) return;
    if (access == Access::atomic && this_thread().has_fenced) order_through(address, true, true);
    for (size_t word = offset / word_bytes; word * word_bytes < offset + bytes; ++word) {
      const size_t left = std::min(offset + bytes - word * word_bytes, word_bytes);
      stamp.bytes = (1 << left) - (1 << offset % word_bytes);
      look_for_race(*region, word, stamp);
    }
  }

  // Most accesses are plain reads of shared memory that was written before the last barrier.
  bool is_quick_read(const Region& region, const char* address, size_t bytes, const void* code) {
    const size_t offset = address - region.data;
    if (bytes > word_bytes || region.last_launch != launch_time_ || offset >= region.bytes ||
        (offset & (bytes - 1)) != 0 || !sm || sm->settings.counts || monitor.spy) {
      return false;
    }
    Word& word = region.words[offset / word_bytes];
    if (word.write.time < block_time_ || !is_done(word.write, true)) return false;
    const auto used = uint8_t(((1 << bytes) - 1) << offset % word_bytes);
    add_read(word,
             Stamp{code, now, uint16_t(thread_in_block), Access::shared, Engine::thread, used},
             true);
    return true;
  }

  void on_register(const void* address, const void* code) const {
    if (!sm || !sm->warp) return;
    for (Accumulator& accumulator : this_thread().accumulators) {
      if (address < accumulator.begin || address >= accumulator.end) continue;
      accumulator.use = code;
      if (accumulator.group < sm->warp->retired_groups) continue;
      fault(concat("A race: the wgmma at ", source_line(accumulator.wgmma),
                   " is still in flight when its accumulator is used at ", source_line(code)),
            "A wait is missing: wgmma.commit_group, and then a wgmma.wait_group that covers it.");
    }
  }

 private:
  struct Race {
    const Region* region;
    size_t word;
    Stamp earlier, later;
    uint32_t value;  // before the later access
  };

  static uint32_t value_of(const Region& region, size_t word) {
    uint32_t value = 0;
    std::memcpy(&value, region.data + word * word_bytes, word_bytes);
    return value;
  }

  // Whether CUDA promises that an earlier access comes before the running thread's next one.
  bool is_done(const Stamp& earlier, bool shared) const {
    if (earlier.time < block_time_) {
      return shared || earlier.time < launch_time_ ||
             earlier.time <= sm->ordering.known(sm->ordering.earlier_blocks()).done;
    }
    if (earlier.engine == Engine::copy_in_flight && shared) return false;
    return earlier.agent == thread_in_block ||
           earlier.time <= sm->ordering.known(earlier.agent).done;
  }

  // The async proxy also needs a fence after a thread's write.
  bool lacks_fence(const Stamp& write, const Stamp& later, bool shared) const {
    if (later.engine < Engine::tma || write.engine >= Engine::tma) return false;
    if (write.time < (shared ? block_time_ : launch_time_)) return false;
    const int agent = write.time < block_time_ ? sm->ordering.earlier_blocks() : write.agent;
    return write.time > sm->ordering.known(agent).fenced[shared];
  }

  void add_read(Word& word, Stamp read, bool shared) const {
    Stamp& slot = word.reads[!is_done(word.reads[0], shared)];
    if (slot.agent == read.agent && slot.time == read.time) read.bytes |= slot.bytes;
    slot = read;
  }

  void look_for_race(Region& region, size_t index, const Stamp& stamp) {
    Word& word = region.words[index];
    const bool shared = region.kind == Region::shared;
    if (stamp.engine == Engine::landed_copy) return void(word.write = stamp);
    const auto is_copy = [](const Stamp& s) {
      return is_write(s.access) &&
             (s.engine == Engine::copy_in_flight || s.engine == Engine::landed_copy);
    };
    const auto races_with = [&](const Stamp& earlier) {
      if ((earlier.bytes & stamp.bytes) == 0) return false;
      if (earlier.access >= Access::atomic && stamp.access >= Access::atomic) return false;
      if (is_copy(earlier) && is_copy(stamp)) return false;  // as when two fetch the same bytes
      return !is_done(earlier, shared) ||
             (is_write(earlier.access) && lacks_fence(earlier, stamp, shared));
    };
    if (is_write(stamp.access)) {
      for (const Stamp* earlier : {&word.write, &word.reads[0], &word.reads[1]}) {
        if (!races_with(*earlier)) continue;
        const Race race = {&region, index, *earlier, stamp, value_of(region, index)};
        const bool is_plain = earlier->engine == Engine::thread && stamp.engine == Engine::thread;
        is_plain ? races_.push_back(race) : report(race);
        break;
      }
      word.write = stamp;
      word.read_before_write = word.reads[0];
      return;
    }
    if (races_with(word.write)) {
      // If the writer has already been past this very read, it is the write that comes too soon.
      const Stamp& before = word.read_before_write;
      const bool is_behind = before.code == stamp.code && !is_done(before, shared) &&
                             word.write.engine == Engine::thread && before.time >= block_time_;
      report({&region, index, is_behind ? stamp : word.write, is_behind ? word.write : stamp});
    }
    add_read(word, stamp, shared);
    if (!shared || word.write.time >= block_time_ || unwritten_region_) return;
    unwritten_region_ = &region;
    unwritten_read_ = stamp;
    returned_early_ = sm->returned_before_barrier;
  }

  std::string cause_of(const Race& race) const {
    const Stamp &earlier = race.earlier, &later = race.later;
    const bool wrote = is_write(earlier.access), shared = race.region->kind == Region::shared;
    if (later.engine >= Engine::tma && is_done(earlier, shared)) {
      return "A fence.proxy.async is missing. TMA and wgmma see a thread's write only after one";
    }
    if (earlier.time < block_time_) {
      return "Blocks run in any order, and two of them share an element. Check the block's "
             "offsets, or use atomicAdd, or split the work into two kernels";
    }
    if (earlier.engine == Engine::copy_in_flight && shared) {
      return "A wait is missing: the cp.async has not landed. Wait for the copies, and then at a "
             "barrier";
    }
    if (earlier.engine == Engine::wgmma) {
      return "The buffer is released too early. A wgmma.wait_group must cover the wgmma before its "
             "thread arrives at a barrier, and the writer must wait at that barrier";
    }
    if (earlier.engine == Engine::tma) {
      return wrote == shared
                 ? "A wait is missing: the TMA load may not have landed. Wait for its "
                   "mbarrier, with the right phase and count of bytes"
                 : "A wait is missing: the TMA store may still be running. Its thread needs a "
                   "cp.async.bulk.wait_group, and then a barrier";
    }
    std::string cause = !wrote                   ? "it is overwritten while it is still being read"
                        : is_write(later.access) ? "it is written twice, unless an index is wrong"
                                                 : "it is read before it is complete";
    cause = "A barrier is missing: " + cause +
            ". All threads must reach a __syncthreads() between these two";
    if (!sm->mbarriers.empty())
      return cause + ", or one side must wait for an mbarrier at which the other arrives";
    if (earlier.agent / lanes_per_warp != later.agent / lanes_per_warp) return cause;
    return cause +
           " (or a __syncwarp(), if only the lanes of one warp share the data; a shuffle orders no "
           "memory)";
  }

  void report(const Race& race) const {
    const std::string element =
        element_at(*race.region, race.region->data + race.word * word_bytes);
    fault(concat("A race: ", describe(race.earlier, element), ", and ",
                 race.earlier.time < block_time_ ? "in another block " : "",
                 describe(race.later, "it")),
          cause_of(race) + ".");
  }

  [[gnu::noinline]] static void reject(const Region& region, const void* address, size_t bytes,
                                       const Stamp& stamp) {
    const std::string access = describe(stamp, element_at(region, address));
    const size_t offset = static_cast<const char*>(address) - region.data;
    if (!sm) {
      return fault(concat("Host code uses ", region.name, " at ", source_line(stamp.code)),
                   "That is GPU memory. Only a kernel, cudaMemset or cudaMemcpy can reach it.");
    }
    if (region.kind == Region::freed) fault("After cudaFree, " + access, "It is freed too soon.");
    if (offset >= region.bytes || offset + bytes > region.bytes) {
      fault(
          concat("An overrun: ", access, ", which has only ", region.bytes / region.element_bytes),
          &region == &dynamic_shared()    ? "The launch asks for too little shared memory."
          : region.kind == Region::shared ? "A shared array is too small, or an index is wrong."
                                          : "");
    }
    if (is_shared(stamp.access) && region.kind != Region::shared) {
      fault("The wrong kind of memory: " + access,
            "That instruction takes an address in shared memory.");
    }
    if (offset % bytes != 0) {
      fault(concat("A misaligned address: ", access, ", ", bytes, " bytes at once"),
            "A vector access must start at a multiple of its size. Check the padding of the rows.");
    }
    fault("An input is changed: " + access, "Inputs must be left as they are.");
  }

  // A launch's first use of a static array counts it against the limits.
  void claim_shared(Region& region) {
    region.last_launch = launch_time_;
    if (&region == &dynamic_shared()) return;
    std::memset(region.data, nan_byte, region.bytes);
    static_arrays_.push_back(&region);
    check_shared_limits();
  }

  void check_shared_limits() const {
    size_t fixed = 0;
    for (const Region* array : static_arrays_) fixed += array->bytes;
    const size_t dynamic = sm->shape.shared_bytes;
    const auto asked = allowed_dynamic_bytes.find(kernel_);
    const bool has_asked = asked != allowed_dynamic_bytes.end();
    const size_t allowed = has_asked ? asked->second : sm->shape.has_opted_in ? dynamic : 0;
    const std::string use = concat("A block uses ", fixed, " bytes of static shared memory and ",
                                   dynamic, " of dynamic, and ");
    if (fixed > default_shared_limit || (allowed == 0 && fixed + dynamic > default_shared_limit)) {
      fault(use + "the limit is 48 KB",
            "More must be dynamic, and asked for with cudaFuncSetAttribute and "
            "cudaFuncAttributeMaxDynamicSharedMemorySize, for this very kernel.");
    }
    if (has_asked && dynamic > allowed) {
      fault(concat(use, "cudaFuncSetAttribute asked for only ", allowed), "Make the two agree.");
    }
    if (fixed + allowed > most_shared_bytes) {
      fault(concat(use, "asks for ", allowed, ", but an H100 has 227 KB for both together"),
            "Use smaller tiles.");
    }
  }

  uint32_t launch_time_ = UINT32_MAX, block_time_ = 0;
  const void* kernel_ = nullptr;
  std::vector<const Region*> static_arrays_;
  std::vector<Race> races_;
  const Region* unwritten_region_ = nullptr;
  Stamp unwritten_read_ = {};
  bool returned_early_ = false;
};
constinit std::optional<Watcher> watcher;

// A hook's caller made an access, in pieces of `piece` bytes.
[[gnu::always_inline]] inline void hook(Access access, char* address, size_t bytes, size_t piece,
                                        void* return_address) {
  const char* code = static_cast<const char*>(return_address) - 1;
  if (last_instruction) *last_instruction = code;
  if (!watcher) return;
  const Region* region = region_at(address);
  if (!region) return watcher->on_register(address, code);
  if (access == Access::polling_read && region->kind == Region::shared) access = Access::shared;
  if (!is_write(access) && watcher->is_quick_read(*region, address, bytes, code)) return;
  for (size_t done = 0; done < bytes; done += piece)
    watcher->on_access(access, address + done, piece, {code});
}

// The widest piece in which a struct that has no special alignment can move.
size_t piece_of(const char* address, size_t bytes) {
  return size_t{1} << std::countr_zero(uintptr_t(address) | bytes | word_bytes);
}

}  // namespace

Monitor::Monitor() {
  settings.observer = &watcher.emplace(*this);
  settings.may_return_early = true;
  launch_status = {};
}

Monitor::~Monitor() {
  settings.observer = before_.observer;
  settings.may_return_early = before_.may_return_early;
  launch_status = {};
  watcher.reset();
}

std::string Monitor::suspicion() const { return watcher ? watcher->suspicion() : ""; }

void* allocate(const char* name, size_t elements, int element_bytes, bool is_input) {
  const Region::Kind kind = is_input ? Region::input : Region::global;
  return add_region(name, kind, elements * element_bytes, element_bytes).data;
}

void deallocate(void* data) {
  Region* region = region_at(data);
  if (!region || region->kind == Region::freed) return;
  region->kind = Region::freed;
  munmap(region->words, stamp_bytes(*region));
}

void* checked_range(const void* data, size_t bytes) {
  const Region* region = region_at(data);
  if (region && static_cast<const char*>(data) + bytes > region->data + region->bytes) {
    fault(concat("An overrun: cudaMemset or cudaMemcpy goes past the end of ", region->name),
          "Its size is in bytes: check the count and the sizeof.");
    throw std::out_of_range(region->name);
  }
  return const_cast<void*>(data);
}

void allow_dynamic_shared(const void* kernel, size_t bytes) {
  allowed_dynamic_bytes[kernel] = bytes;
}

// With its helpers inlined, an access can be traced through each of them to the kernel's own line.
std::string source_line(const void* code) {
  static std::map<const void*, std::string> known;
  if (known.contains(code)) return known[code];
  Dl_info program = {};
  if (dladdr(code, &program) == 0) return "";
  std::ostringstream command;
  command << "addr2line -i -e '" << program.dli_fname << "' " << std::hex
          << uintptr_t(code) - uintptr_t(program.dli_fbase) << " 2>&1";
  Texts lines;  // the innermost first
  // NOLINTNEXTLINE(bugprone-command-processor): the command holds nothing of the user's
  FILE* pipe = popen(command.str().c_str(), "r");
  for (char frame[4096]; pipe && std::fgets(frame, sizeof frame, pipe);) {
    const char* slash = std::strrchr(frame, '/');
    const bool is_ours =
        std::strstr(frame, "/include/c++/") || std::strstr(frame, "support/emulator/");
    if (!slash || is_ours || !std::isdigit(slash[std::strcspn(slash, ":") + 1])) continue;
    const std::string line(slash + 1, std::strcspn(slash + 1, " \n"));
    if (lines.empty() || lines.back() != line) lines.push_back(line);
  }
  if (pipe) pclose(pipe);
  if (lines.size() < 2) return known[code] = join(lines);
  return known[code] = concat(lines[0], " (called from ", join(std::span(lines).subspan(1)), ")");
}

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler's names
#define HOOK(name, access, bytes)                                     \
  extern "C" void __tsan_##name##bytes(char* address) {               \
    hook(access, address, bytes, bytes, __builtin_return_address(0)); \
  }
#define HOOKS(name, access)                                                              \
  HOOK(name, access, 1)                                                                  \
  HOOK(name, access, 2)                                                                  \
  HOOK(name, access, 4)                                                                  \
  HOOK(name, access, 8)                                                                  \
  HOOK(name, access, 16)                                                                 \
  extern "C" void __tsan_##name##_range(char* address, size_t bytes) {                   \
    hook(access, address, bytes, piece_of(address, bytes), __builtin_return_address(0)); \
  }
HOOKS(read, Access::global_read)
HOOKS(write, Access::global_write)
HOOKS(unaligned_read, Access::global_read)  // as clang calls those whose alignment it cannot tell
HOOKS(unaligned_write, Access::global_write)
HOOKS(volatile_read, Access::polling_read)
HOOKS(volatile_write, Access::global_write)
extern "C" void __tsan_init() {}
extern "C" void __tsan_vptr_update(void** /*address*/, void* /*value*/) {}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace flash::emulated

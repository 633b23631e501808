// The judge's device when it runs on the emulator. The user's file is compiled with
// -fsanitize=thread, which makes every plain read and write call a hook with its address. The hooks
// are ours, not ThreadSanitizer's: they count traffic, and find overruns and races.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>
#include <vector>

#include "support/judge/judge.h"
#include "support/emulator/textbook.h"
#include "support/common/text.h"

namespace flash_judge {
namespace {

using flash::concat;
using namespace flash::emulated;

constexpr int word_bytes = 4, sector_bytes = 32;
constexpr size_t default_shared_limit = 48 << 10;

// One access to some bytes of a word. A site whose line is 0 holds an instruction's address.
struct Stamp {
  Site site = {nullptr, 0};
  uint32_t time = 0;
  uint16_t thread = 0;
  uint8_t bytes = 0;  // one bit each
  Access access = Access::global_read;
};
struct Word {
  Stamp write, read;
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
  std::vector<Word> words;
  uint32_t last_launch = 0;
};
constinit char* arena = nullptr;
constinit std::vector<Region> regions;

Region& add_region(const char* name, Region::Kind kind, size_t bytes, size_t element_bytes) {
  constexpr int private_memory = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  if (!arena) {
    arena = static_cast<char*>(
        mmap(nullptr, slot_count * slot_bytes, PROT_NONE, private_memory, -1, 0));
    regions.reserve(slot_count);
  }
  char* data = arena + regions.size() * slot_bytes + slot_margin;
  if (arena == MAP_FAILED || regions.size() == slot_count || bytes > 2 * slot_margin ||
      mprotect(data, bytes, PROT_READ | PROT_WRITE) != 0) {
    fail(concat("The emulator has no room for ", bytes, " bytes of ", name),
         "It allows 4096 allocations of up to 32 MB. Size scratch memory by heads, seq and dim.");
  }
  std::memset(data, nan_byte, bytes);
  std::vector<Word> words(kind == Region::input ? 0 : flash::ceil_div(bytes, word_bytes));
  return regions.emplace_back(name, kind, data, bytes, element_bytes, std::move(words));
}

Region* region_at(const void* address) {
  const size_t slot = (uintptr_t(address) - uintptr_t(arena)) / slot_bytes;
  return slot < regions.size() ? &regions[slot] : nullptr;
}

std::string describe(Site site) {
  if (site.line == 0) return source_line(site.file);
  const char* slash = std::strrchr(site.file, '/');
  return concat(slash ? slash + 1 : site.file, ":", site.line);
}

bool is_write(Access access) { return access != Access::global_read && access != Access::shared; }

std::string describe(const Stamp& stamp, const std::string& what) {
  return concat("thread ", stamp.thread, is_write(stamp.access) ? " writes " : " reads ", what,
                " at ", describe(stamp.site));
}

std::string element_at(const Region& region, const void* address) {
  const auto offset = double(static_cast<const char*>(address) - region.data);
  const auto element = int64_t(std::floor(offset / region.element_bytes));
  return concat(region.element_bytes == 1 ? "byte " : "element ", element, " of ", region.name);
}

// Global memory moves in sectors, and a warp's request costs one for each that its lanes touch. The
// lanes run one after another, so a request is put back together from each lane's n-th access at
// one place in the code.
class Requests {
 public:
  void start_over() { warp_ = -1; }

  bool touches_new_sector(const void* address, Site site) {
    const int warp = thread_in_block / lanes_per_warp, lane = thread_in_block % lanes_per_warp;
    if (std::exchange(warp_, warp) != warp) by_site_.clear();
    auto& [accesses, sectors] = by_site_[{site.file, site.line}];
    const size_t n = accesses[lane]++, sector = uintptr_t(address) / sector_bytes;
    if (n == sectors.size()) sectors.emplace_back();
    sectors[n][lane] = sector;
    return std::ranges::count(sectors[n], sector) == 1;
  }

 private:
  using PerLane = std::array<size_t, lanes_per_warp>;
  int warp_ = -1;
  std::map<std::pair<const char*, int>, std::pair<PerLane, std::vector<PerLane>>> by_site_;
};

class Monitor final : public Observer {
 public:
  Monitor() { shared_memory = dynamic_.data; }

  bool has_extern_shared = false;
  size_t allowed_dynamic_bytes = 0;  // by cudaFuncSetAttribute

  std::string watch(Pass pass, const Arguments& arguments, Measures* measures) {
    counts_ = {};
    conflicts_.clear();
    unwritten_region_ = nullptr;
    has_partial_tile_ = arguments.seq % 128 != 0;
    counts_requests_ = measures && !arguments.causal;  // it is slow, and once is enough
    settings.may_return_early = true;
    settings.observer = this;
    pass(arguments);
    const auto fewer = [](auto& a, auto& b) { return a.second < b.second; };
    if (const auto worst = std::ranges::max_element(conflicts_, fewer); worst != conflicts_.end()) {
      std::snprintf(counts_.worst_conflicts, sizeof counts_.worst_conflicts, ", most at %s",
                    describe(Site(worst->first.first, worst->first.second)).c_str());
    }
    if (measures) *measures = counts_;
    if (!unwritten_region_) return "";
    const std::string part = concat("a part of ", unwritten_region_->name);
    if (is_copy_in_flight_) {
      return "A wait is missing: " + describe(unwritten_read_, part) +
             ", before its cp.async has landed. Wait for the copies, and then at a barrier.";
    }
    return "Shared memory starts as NaN, and " +
           describe(unwritten_read_, part + " that nobody wrote") + ".";
  }

  void on_launch(const LaunchShape& shape) override {
    launch_time_ = ++now_;
    in_kernel_ = true;
    dynamic_.bytes = shape.shared_bytes;
    static_bytes_ = 0;
  }

  void on_end(const std::string& error) override {
    settle_races();
    in_kernel_ = false;
    if (error.empty()) return;
    fail("The kernel was stopped, because " + error,
         error.starts_with("not all")
             ? "A barrier or a shuffle is in a branch or a loop that only some threads take."
             : "The launch is beyond a GPU's limits, or an instruction is misused.");
  }

  void on_event(Event event) override {
    settle_races();
    counts_.mma += event == mma;
    counts_.overlapped_mma += event == mma && !copies_in_flight().empty();
    counts_.barriers += event == barrier;
    if (event == barrier || event == block_starts) requests_.start_over();
    if (event == warp_meets) meeting_time_ = ++now_;
    if (event == barrier) barrier_time_ = ++now_;
    if (event != block_starts) return;
    block_time_ = ++now_;
    for (Region& region : regions) {
      if (region.kind == Region::shared) std::memset(region.data, nan_byte, region.bytes);
    }
  }

  void on_shared_request(Site site, int bank_conflicts) override {
    ++counts_.shared_accesses;
    counts_.bank_conflicts += bank_conflicts;
    if (bank_conflicts > 0) conflicts_[{site.file, site.line}] += bank_conflicts;
  }

  // Most reads are of a tile that another thread has just read, and need no second look.
  bool is_repeated_read(const Region& region, const char* address, size_t bytes) const {
    const size_t offset = address - region.data;
    if (counts_requests_ || region.kind != Region::shared || offset >= region.bytes) return false;
    if (bytes > word_bytes || (offset & (bytes - 1)) != 0) return false;
    const Word& word = region.words[offset / word_bytes];
    return word.read.time == now_ && word.write.time < barrier_time_;
  }

  // Addresses outside every region are a thread's own variables, or its kernel's arguments.
  [[gnu::noinline]] void on_access(Access access, const void* address, size_t bytes,
                                   Site site) override {
    Region* region = region_at(address);
    if (!region) return;
    const size_t offset = static_cast<const char*>(address) - region->data;
    Stamp stamp = {site, now_, uint16_t(thread_in_block), 0, access};
    if (!in_kernel_ || region->kind == Region::freed || offset >= region->bytes ||
        offset + bytes > region->bytes || (offset & (bytes - 1)) != 0 ||
        (region->kind == Region::input && is_write(access))) {
      reject(*region, address, bytes, stamp);
    }
    if (region->kind == Region::shared) {
      if (region->last_launch != launch_time_) claim_shared(*region);
      if (counts_requests_) record_banks(offset, bytes, site);
    } else {
      (is_write(access) ? counts_.bytes_written : counts_.bytes_read) += int64_t(bytes);
      if (counts_requests_) counts_.sectors += requests_.touches_new_sector(address, site);
      if (region->kind == Region::input) return;
    }
    stamp.bytes = ((1 << std::min<size_t>(bytes, word_bytes)) - 1) << offset % word_bytes;
    for (size_t word = offset / word_bytes; word * word_bytes < offset + bytes; ++word) {
      look_for_race(*region, word, stamp);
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
  bool is_ordered(const Stamp& earlier, const Region& region) const {
    if (earlier.time < block_time_) {
      return earlier.time < launch_time_ || region.kind == Region::shared;
    }
    if (earlier.time < barrier_time_ || earlier.thread == thread_in_block) return true;
    return is_in_this_warp(earlier) && earlier.time < meeting_time_;
  }

  static bool is_in_this_warp(const Stamp& stamp) {
    return stamp.thread / lanes_per_warp == thread_in_block / lanes_per_warp;
  }

  // Threads run one after another, so it is enough to keep a word's last write, and the first of
  // the reads that nothing has yet put in order.
  void look_for_race(Region& region, size_t index, const Stamp& stamp) {
    Word& word = region.words[index];
    const auto races_with = [&](const Stamp& earlier) {
      const bool both_atomic = earlier.access == Access::atomic && stamp.access == Access::atomic;
      return !is_ordered(earlier, region) && (earlier.bytes & stamp.bytes) && !both_atomic;
    };
    if (is_write(stamp.access)) {
      const Stamp& earlier = races_with(word.write) ? word.write : word.read;
      if (races_with(earlier)) {
        races_.push_back({&region, index, earlier, stamp, value_of(region, index)});
      }
      word.write = stamp;
      return;
    }
    if (races_with(word.write)) report({&region, index, word.write, stamp});
    if (is_ordered(word.read, region)) word.read = stamp;
    if (region.kind != Region::shared || unwritten_region_) return;
    // The destination of an async copy is all ones until it lands.
    is_copy_in_flight_ = word.write.time >= block_time_ &&
                         word.write.access == Access::shared_write && ~value_of(region, index) == 0;
    if (word.write.time < block_time_ || is_copy_in_flight_) {
      unwritten_region_ = &region;
      unwritten_read_ = stamp;
    }
  }

  // A hook runs before its write. Only now can we excuse a write that changed nothing, as when all
  // of a warp's lanes store the same sum.
  void settle_races() {
    for (const Race& race : races_) {
      if (value_of(*race.region, race.word) != race.value) report(race);
    }
    races_.clear();
  }

  [[noreturn]] void report(const Race& race) const {
    const auto& [region, word, earlier, later, value] = race;
    const bool other_block = earlier.time < block_time_;
    const bool same_warp = earlier.thread / lanes_per_warp == later.thread / lanes_per_warp;
    std::string cause =
        "A barrier is missing. All threads must reach a __syncthreads() between these two";
    if (same_warp) cause += " (or a __syncwarp(), if only the lanes of one warp share the data)";
    if (is_write(earlier.access) && is_write(later.access)) cause += ", unless an index is wrong";
    if (other_block) {
      cause =
          "Blocks run in any order, and two of them share an element. Check the block's "
          "offsets, or use atomicAdd, or split the work into two kernels";
    }
    fail(
        concat("A race: ", describe(earlier, element_at(*region, region->data + word * word_bytes)),
               ", and ", other_block ? "in another block " : "", describe(later, "it")),
        cause + ".");
  }

  [[noreturn]] void reject(const Region& region, const void* address, size_t bytes,
                           const Stamp& stamp) const {
    const std::string access = describe(stamp, element_at(region, address));
    const size_t offset = static_cast<const char*>(address) - region.data;
    if (!in_kernel_) {
      fail(concat("Host code uses ", region.name, " at ", describe(stamp.site)),
           "That is GPU memory. Only a kernel, cudaMemset or cudaMemcpy can reach it.");
    }
    if (region.kind == Region::freed) fail("After cudaFree, " + access, "It is freed too soon.");
    if (offset >= region.bytes || offset + bytes > region.bytes) {
      const char* cause =
          "An index is wrong. The arrays are [heads, seq, dim], and LSE [heads, seq].";
      if (has_partial_tile_) {
        cause = "The last tile is not guarded. Nothing at or past seq may be loaded or stored.";
      }
      if (region.kind == Region::shared)
        cause = "A shared array is too small, or an index is wrong.";
      if (&region == &dynamic_) cause = "The launch asks for too little shared memory.";
      fail(concat("An overrun: ", access, ", which has only ", region.bytes / region.element_bytes),
           cause);
    }
    if (offset % bytes != 0) {
      fail(concat("A misaligned address: ", access, ", ", bytes, " bytes at once"),
           "A vector access must start at a multiple of its size. Check the padding of the rows.");
    }
    fail("An input is changed: " + access, "Inputs must be left as they are.");
  }

  // A launch's first use of a shared array counts it against the limit.
  void claim_shared(Region& region) {
    region.last_launch = launch_time_;
    if (&region != &dynamic_) static_bytes_ += region.bytes;
    const bool must_ask = has_extern_shared && dynamic_.bytes > allowed_dynamic_bytes;
    const size_t bytes = static_bytes_ + (must_ask ? dynamic_.bytes : 0);
    if (bytes <= default_shared_limit) return;
    fail(concat("A block uses ", bytes, " bytes of shared memory, and the limit is 48 KB"),
         "More must be dynamic, and asked for with cudaFuncSetAttribute and "
         "cudaFuncAttributeMaxDynamicSharedMemorySize.");
  }

  Region& dynamic_ =
      add_region("dynamic shared memory", Region::shared, Settings().shared_memory_limit, 1);
  uint32_t now_ = 0, launch_time_ = 0, block_time_ = 0, barrier_time_ = 0, meeting_time_ = 0;
  bool in_kernel_ = false, has_partial_tile_ = false, counts_requests_ = false;
  size_t static_bytes_ = 0;
  Measures counts_ = {};
  std::map<std::pair<const char*, int>, int64_t> conflicts_;  // by site
  Requests requests_;
  std::vector<Race> races_;
  const Region* unwritten_region_ = nullptr;
  Stamp unwritten_read_;
  bool is_copy_in_flight_ = false;
};

// It is made first, because the user's file may declare shared memory outside any function.
[[gnu::init_priority(101)]] Monitor monitor;

// A hook's caller made an access, in pieces of `piece` bytes.
[[gnu::always_inline]] inline void hook(Access access, char* address, size_t bytes, size_t piece,
                                        void* return_address) {
  const char* instruction = static_cast<const char*>(return_address) - 1;
  if (last_instruction) *last_instruction = instruction;
  const Region* region = region_at(address);
  if (!region || (!is_write(access) && monitor.is_repeated_read(*region, address, bytes))) return;
  for (size_t done = 0; done < bytes; done += piece) {
    monitor.on_access(access, address + done, piece, Site(instruction, 0));
  }
}

// The widest piece in which a struct that has no special alignment can move.
size_t piece_of(const char* address, size_t bytes) {
  return size_t{1} << std::countr_zero(uintptr_t(address) | bytes | word_bytes);
}

}  // namespace

const bool is_gpu = false;

void* allocate(const char* name, size_t elements, int element_bytes, bool is_input) {
  const Region::Kind kind = is_input ? Region::input : Region::global;
  return add_region(name, kind, elements * element_bytes, element_bytes).data;
}

void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

std::string run(bool backward, const Arguments& arguments, Measures* measures) {
  return monitor.watch(backward ? kernel.backward : kernel.forward, arguments, measures);
}

void* declare_shared(const char* name, size_t bytes, size_t element_bytes) {
  if (bytes > 0) return add_region(name, Region::shared, bytes, element_bytes).data;
  monitor.has_extern_shared = true;
  return monitor.shared_memory;
}

void allow_dynamic_shared(size_t bytes) {
  monitor.allowed_dynamic_bytes = std::max(monitor.allowed_dynamic_bytes, bytes);
}

void free_scratch(void* data) {
  if (Region* region = region_at(data)) region->kind = Region::freed;
}

void* checked_range(const void* data, size_t bytes) {
  const Region* region = region_at(data);
  if (region && static_cast<const char*>(data) + bytes > region->data + region->bytes) {
    fail(concat("An overrun: cudaMemset or cudaMemcpy goes past the end of ", region->name),
         "Its size is in bytes: check the count and the sizeof.");
  }
  return const_cast<void*>(data);
}

// NOLINTBEGIN(bugprone-reserved-identifier,bugprone-macro-parentheses): the compiler's names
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
extern "C" void __tsan_init() {}
extern "C" void __tsan_vptr_update(void** /*address*/, void* /*value*/) {}
// NOLINTEND(bugprone-reserved-identifier,bugprone-macro-parentheses)

}  // namespace flash_judge

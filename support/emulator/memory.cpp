// Shared memory's addresses, and the checking and counting of accesses.
#include <cstring>

#include "support/common/numbers.h"
#include "support/emulator/cuda.h"
#include "support/emulator/sm.h"

namespace flash::emulated {
namespace {

constexpr int banks = 32, bank_bytes = 4, sector_bytes = 32;
constexpr uint32_t swizzle_period = 1024;  // each shared array starts at a multiple of this

// Calls `body` with each different value of address / unit. Lanes that take no part have address 0.
void for_each_unit(std::span<const uintptr_t> addresses, int unit, auto body) {
  uintptr_t seen[lanes_per_warp], *end = seen;
  for (const uintptr_t address : addresses) {
    if (address != 0 && std::find(seen, end, address / unit) == end) body(*end++ = address / unit);
  }
}

// A request is served in parts of 32 words: 8 lanes, if each wants 16 bytes. A bank serves one word
// a pass, so a part takes as many passes as the most different words that it wants from one bank.
int bank_conflicts(std::span<const uintptr_t> addresses, size_t bytes) {
  int conflicts = 0;
  for (size_t first = 0, part = banks / ceil_div(bytes, bank_bytes); first < banks; first += part) {
    int passes[banks] = {};
    for_each_unit(addresses.subspan(first, part), bank_bytes,
                  [&](uintptr_t word) { ++passes[word % banks]; });
    conflicts += std::max(std::ranges::max(passes) - 1, 0);
  }
  return conflicts;
}

// Dynamic shared memory comes first, and the static arrays in the order of their first use.
auto& shared_arrays() {
  auto& arrays = sm->shared_arrays;
  if (arrays.empty()) arrays.push_back({swizzle_period, {sm->shared, sm->shape.shared_bytes}});
  return arrays;
}

}  // namespace

char* declare_shared(const char* name, size_t bytes, size_t element_bytes) {
  if (settings.observer) return settings.observer->declare_shared(name, bytes, element_bytes);
  struct alignas(swizzle_period) Piece {
    char bytes[swizzle_period];
  };
  thread_local std::vector<std::vector<Piece>> arrays(
      1, std::vector<Piece>(most_shared_bytes / sizeof(Piece)));
  return (bytes == 0 ? arrays[0] : arrays.emplace_back(ceil_div(bytes, sizeof(Piece))))[0].bytes;
}

char* shared_bytes() { return sm->shared; }

size_t __cvta_generic_to_shared(const void* pointer) {
  auto& arrays = shared_arrays();
  const auto* byte = static_cast<const char*>(pointer);
  Observer* observer = sm->settings.observer;
  const std::span<char> array = observer ? observer->shared_array_at(pointer) : arrays[0].second;
  for (const auto& [address, known] : arrays) {
    if (known.data() == array.data()) return uint32_t(address + (byte - array.data()));
  }
  const size_t end = arrays.back().first + arrays.back().second.size();
  arrays.emplace_back((ceil_div(end, swizzle_period) + 1) * swizzle_period, array);
  return uint32_t(arrays.back().first + (byte - array.data()));
}

void* __cvta_shared_to_generic(size_t address) {
  const auto& arrays = shared_arrays();
  const int offset = std::clamp(int(address), -(1 << 20), 1 << 20);
  size_t i = arrays.size() - 1;
  while (i > 0 && offset + int{swizzle_period / 2} < int(arrays[i].first)) --i;
  return arrays[i].second.data() + (offset - int(arrays[i].first));
}

[[gnu::noinline]] void record(Access access, const void* address, size_t bytes,
                              const void* return_address) {
  if (!return_address) return_address = __builtin_return_address(0);
  record(access, address, bytes, Origin{static_cast<const char*>(return_address) - 1});
}

void record(Access access, const void* address, size_t bytes, Origin origin) {
  if (Observer* observer = sm->settings.observer) {
    return observer->on_access(access, address, bytes, origin);
  }
  const size_t offset = uintptr_t(address) - uintptr_t(sm->shared);
  if (is_misaligned(access, address, bytes, origin)) fault("misaligned address");
  if (is_shared(access) && offset >= sm->shape.shared_bytes) fault("address outside shared memory");
  if (sm->settings.counts) count(access, address, bytes, origin);
}

void count(Access access, const void* address, size_t bytes, Origin origin) {
  Counts& counts = *sm->settings.counts;
  if (!is_shared(access)) {
    (is_write(access) ? counts.global_bytes_written : counts.global_bytes_read) += int64_t(bytes);
    counts.sectors += origin.engine == Engine::tma && uintptr_t(address) % sector_bytes == 0;
  }
  if (origin.engine != Engine::thread && origin.engine != Engine::copy_in_flight) return;
  auto here = std::ranges::find_if(sm->requests, [&](const Requests& other) {
    return other.code == origin.code && other.bytes == bytes &&
           other.is_shared == is_shared(access);
  });
  if (here == sm->requests.end()) {
    here = sm->requests.insert(here, {origin.code, bytes, is_shared(access)});
  }
  const size_t n = here->made[this_lane()]++;
  if (n == here->addresses.size()) here->addresses.emplace_back();
  here->addresses[n][this_lane()] = uintptr_t(address);
}

void count_requests() {
  for (const Requests& here : sm->requests) {
    Counts& counts = *sm->settings.counts;
    (here.is_shared ? counts.shared_accesses : counts.global_accesses) +=
        std::ssize(here.addresses);
    int64_t conflicts = 0;
    for (const auto& request : here.addresses) {
      if (here.is_shared) conflicts += bank_conflicts(request, here.bytes);
      if (!here.is_shared)
        for_each_unit(request, sector_bytes, [&](uintptr_t) { ++counts.sectors; });
    }
    if (conflicts == 0) continue;
    counts.bank_conflicts += conflicts;
    auto& all = counts.conflicts_at;
    const auto known = std::ranges::find(all, here.code, [](auto& entry) { return entry.first; });
    (known == all.end() ? all.emplace_back(here.code, 0) : *known).second += conflicts;
  }
  sm->requests.clear();
}

bool has_copies_in_flight() { return !this_thread().copies.empty() || !sm->loading.empty(); }

void count_mma() {
  if (!sm->settings.counts) return;
  ++sm->settings.counts->mma;
  sm->settings.counts->overlapped_mma += has_copies_in_flight();
}

}  // namespace flash::emulated

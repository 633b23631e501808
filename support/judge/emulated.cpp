// The judge's device when it runs on the emulator, whose monitor finds races and overruns.
#include <cstring>

#include "support/emulator/monitor.h"
#include "support/judge/job.h"

namespace flash_judge {

namespace emulated = flash::emulated;

void* allocate(const char* name, size_t elements, int element_bytes, bool is_input) {
  return emulated::allocate(name, elements, element_bytes, is_input);
}

void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }

std::string run(bool backward, const Arguments& arguments, Measures* measures) {
  const char* of_overrun =
      arguments.seq % 128 != 0
          ? "The last tile is not guarded. Nothing at or past seq may be loaded or stored."
          : "An index is wrong. The arrays are [heads, seq, dim], and LSE [heads, seq].";
  emulated::Monitor monitor;
  monitor.on_fault = [&](const emulated::Fault& fault) {
    fail(fault.what, fault.cause.empty() ? of_overrun : fault.cause,
         fault.unsupported ? Report::unsupported : Report::failed);
  };
  emulated::Counts counts;
  emulated::settings.counts = measures ? &counts : nullptr;
  (backward ? kernel.backward : kernel.forward)(arguments);
  emulated::settings.counts = nullptr;
  if (measures)
    *measures = {counts, counts.sectors, counts.barriers, counts.mma, counts.overlapped_mma};
  if (measures && counts.bank_conflicts > 0) {
    const auto conflicts = [](const auto& place) { return place.second; };
    const auto worst = std::ranges::max_element(counts.conflicts_at, {}, conflicts);
    set_text(measures->worst_conflicts, ", most at " + emulated::source_line(worst->first));
  }
  return monitor.suspicion();
}

}  // namespace flash_judge

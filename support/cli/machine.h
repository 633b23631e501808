// What this computer has: the host and perhaps a GPU, each with its memory and its timer.
#pragma once
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace flash::cli {

using Buffer = std::unique_ptr<char, void (*)(void*)>;
using Work = std::function<void(void* stream)>;  // something to time, enqueued on that stream

struct Device {
  bool present = false;     // if it is not, it has no functions
  std::string description;  // its name, or why there is none
  double (*bytes_free)();
  // Aligned to 256 bytes. Every byte starts as 0xff, which is NaN in all three dtypes.
  Buffer (*allocate)(size_t bytes);
  // Without a stream, it waits for all earlier kernels, and either end may be on the host.
  void (*copy)(char* to, const char* from, size_t bytes, void* stream);
  // The milliseconds of each run of `work`. By default, there are enough runs for a median.
  std::vector<double> (*times)(const Work& work, std::optional<int> runs);
  int sm = 0;  // a GPU's compute capability: 90 is sm_90
};
const Device& host();
const Device& find_gpu();

}  // namespace flash::cli

// libFuzzer on the .npy reader: any bytes are either refused or read, each element exactly once.
#include <cstdlib>

#include "tests/npy_bytes.h"

using namespace flash;
using namespace flash::cli;

namespace {

void try_to_read(std::string bytes) {
  if (bytes.empty()) return;
  try {
    const NpyFile file("a.npy", File(fmemopen(bytes.data(), bytes.size(), "rb"), std::fclose));
    size_t count = 1;
    for (const int64_t size : file.dims()) count *= size;
    std::vector<int> visits(count);
    file.read([&](int64_t n, double) { visits.at(n)++; },
              file.rank() >= 2 && bytes.back() % 2 == 1);
    if (std::ranges::count(visits, 1) != std::ssize(visits)) std::abort();
  } catch (const Failure& failure) {
    if (failure.exit != Exit::bad_input) std::abort();
  }
}

}  // namespace

// Chance alone would seldom get past the header, so the input is also tried as parts of a good one.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string input(data, data + size);
  const size_t split = std::min(input.find('\n'), size);
  const std::string text = input.substr(0, split), values = input.substr(split);
  try_to_read(input);
  try_to_read(npy_with_header(text, values));
  try_to_read(
      npy_with_header("{'shape': (2,), 'fortran_order': False, 'descr': '" + text + "'}", values));
  try_to_read(
      npy_with_header("{'descr': '>i2', 'fortran_order': True, 'shape': (" + text + ")}", values));
  return 0;
}

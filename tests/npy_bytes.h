// Spells out .npy files byte by byte, so that the tests do not rely on the code that they test.
#pragma once
#include <algorithm>
#include <bit>
#include <string>
#include <vector>

#include "support/cli/npy.h"
#include "support/common/numbers.h"

namespace flash::cli {

inline std::string npy_with_header(const std::string& header, const std::string& data = "",
                                   int version = 1) {
  std::string bytes = std::string("\x93NUMPY") + char(version) + '\0';
  for (int n = 0; n < (version == 1 ? 2 : 4); n++) bytes += char((header.size() + 1) >> 8 * n);
  return bytes + header + "\n" + data;
}

inline std::string encode(const std::string& type, double value) {
  const int size = type[2] - '0';
  uint64_t bits = std::bit_cast<uint64_t>(value);
  if (type[1] != 'f' && type[1] != 'V') bits = int64_t(value);
  if (type[1] == 'V') bits = round_to<bf16>(float(value)).bits;
  if (type[1] == 'f' && size == 2) bits = round_to<fp16>(float(value)).bits;
  if (type[1] == 'f' && size == 4) bits = std::bit_cast<uint32_t>(float(value));
  std::string bytes;
  for (int n = 0; n < size; n++) bytes += char(bits >> 8 * n);
  if (type[0] == '>') std::ranges::reverse(bytes);
  return bytes;
}

// `values` are in the file's order, and repeat until the array is full.
inline std::string npy(const Dims& dims, const std::vector<double>& values = {0},
                       const std::string& type = "<f4", bool fortran = false, int version = 1) {
  size_t count = 1;
  for (const int64_t size : dims) count *= size;
  std::string data;
  for (size_t n = 0; n < count; n++) data += encode(type, values[n % values.size()]);
  const std::string header =
      concat("{'descr': '", type, "', 'fortran_order': ", fortran ? "True" : "False",
             ", 'shape': ", dims_text(dims), ", }");
  return npy_with_header(header, data, version);
}

inline std::vector<double> values_of(const NpyFile& file, bool transposed = false) {
  std::vector<double> values;
  const auto store = [&](int64_t n, double x) {
    values.resize(std::max<size_t>(values.size(), n + 1));
    values[n] = x;
  };
  file.read(store, transposed);
  return values;
}

}  // namespace flash::cli

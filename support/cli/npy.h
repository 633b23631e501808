// Reading and writing NumPy's format. A .npy file is
//
//   \x93NUMPY  major minor  length  {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3)}  data
//
// where the length of the text takes two bytes in version 1, and four in versions 2 and 3.
#pragma once
#include <atomic>

#include "support/cli/tensor.h"
#include "support/common/text.h"

namespace flash::cli {

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;
using Dims = std::vector<int64_t>;

std::string dims_text(const Dims& dims);  // as Python prints a shape

class NpyFile {
 public:
  // These read and check the header alone, so a file's size is known before it is loaded.
  explicit NpyFile(const std::string& path);
  NpyFile(std::string name, File file);

  const Dims& dims() const { return dims_; }
  int rank() const { return int(dims_.size()); }
  bool holds_floats() const { return kind_ == 'f' || kind_ == 'V'; }
  bool holds_integers() const { return kind_ == 'i' || kind_ == 'u'; }
  Dtype nearest_dtype() const;

  // Calls store(n, value) for each element, where n is its offset in a C-ordered array: of this
  // shape, or with `transposed`, of this shape with the last two axes swapped.
  void read(const std::function<void(int64_t, double)>& store, bool transposed = false) const;

  [[noreturn]] void refuse(const auto&... parts) const { flash::refuse(name_, ": ", parts...); }

 private:
  std::string read_header(int64_t file_bytes);
  void parse_header(std::string header);
  void parse_type(const std::string& type);
  void read_bytes(void* to, size_t count) const;
  double decode(const unsigned char* bytes) const;

  std::string name_;
  File file_;
  Dims dims_;
  int64_t count_ = 1, data_start_ = 0;
  char kind_ = 0;
  int element_bytes_ = 0;
  bool big_endian_ = false, fortran_order_ = false;
};

// Writes float32, with the tensor's axes in `layout`'s order. Returns false on an error, which is
// then in errno, or as soon as `stop` is set.
bool write_npy(std::FILE* file, const Tensor& tensor, Layout layout, const Dims& dims,
               const std::atomic<int>& stop = 0);

// What to say about a .npz archive, which is a zip of .npy files.
std::string how_to_unpack(const std::string& archive, const std::string& folder);

}  // namespace flash::cli

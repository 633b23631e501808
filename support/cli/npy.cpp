#include "support/cli/npy.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstring>

#include "support/cli/progress.h"

namespace flash::cli {
namespace {

constexpr std::string_view magic = "\x93NUMPY";

File open_regular_file(const std::string& path) {
  struct stat facts = {};
  if (stat(path.c_str(), &facts) != 0 || !S_ISREG(facts.st_mode)) {  // a pipe could block for ever
    refuse(path, ": not a regular file; save an array there with numpy.save");
  }
  File file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) give_up("cannot read ", path, ": ", std::strerror(errno));
  return file;
}

uint64_t unsigned_from(const unsigned char* bytes, int count, bool big_endian) {
  uint64_t value = 0;
  for (int n = 0; n < count; n++) value = value << 8 | bytes[big_endian ? n : count - 1 - n];
  return value;
}

std::string for_shell(const std::string& path) {
  std::string quoted = "'";
  for (const char c : path) quoted += c == '\'' ? R"('\'')" : std::string(1, c);
  return quoted + "'";
}

}  // namespace

std::string dims_text(const Dims& dims) {
  return concat("(", join(dims), dims.size() == 1 ? ",)" : ")");
}

std::string how_to_unpack(const std::string& archive, const std::string& folder) {
  return concat("unpack it with: python3 -m zipfile -e ", for_shell(archive), " ",
                for_shell(folder));
}

NpyFile::NpyFile(const std::string& path) : NpyFile(path, open_regular_file(path)) {}

NpyFile::NpyFile(std::string name, File file) : name_(std::move(name)), file_(std::move(file)) {
  std::fseek(file_.get(), 0, SEEK_END);
  const int64_t file_bytes = std::ftell(file_.get());
  std::fseek(file_.get(), 0, SEEK_SET);
  parse_header(read_header(file_bytes));

  double bytes = element_bytes_;
  for (const int64_t size : dims_) bytes *= double(size);
  const auto present = double(file_bytes - data_start_);
  if (std::ranges::count(dims_, 0) > 0) refuse("it is empty: its shape is ", dims_text(dims_));
  if (bytes != present) {
    refuse(bytes > present ? "it is cut short by " : "it is too long by ",
           bytes_text(std::fabs(bytes - present)), ": shape ", dims_text(dims_), " needs ",
           bytes_text(bytes), ", and it has ", bytes_text(present), "; save it again");
  }
  count_ = int64_t(bytes) / element_bytes_;
}

Dtype NpyFile::nearest_dtype() const {
  if (kind_ == 'V') return Dtype::bf16;
  return element_bytes_ == 2 ? Dtype::fp16 : Dtype::fp32;
}

void NpyFile::read(const std::function<void(int64_t, double)>& store, bool transposed) const {
  struct Axis {
    int64_t size, stride = 1, index = 0;
  };
  // Find each axis's stride at the destination, then list the axes with the file's fastest first.
  std::vector<Axis> axes;
  for (int n = rank() - 1; n >= 0; n--) axes.push_back({dims_[n]});
  if (transposed) std::swap(axes[0], axes[1]);
  for (int n = 1; n < rank(); n++) axes[n].stride = axes[n - 1].stride * axes[n - 1].size;
  if (transposed) std::swap(axes[0], axes[1]);
  if (fortran_order_) std::ranges::reverse(axes);

  start_step("reading " + name_.substr(name_.rfind('/') + 1));
  constexpr int64_t chunk = 1 << 14;  // elements
  std::vector<unsigned char> bytes(chunk * element_bytes_);
  std::fseek(file_.get(), data_start_, SEEK_SET);
  int64_t offset = 0;
  for (int64_t n = 0; n < count_; n++) {
    if (n % chunk == 0) {
      read_bytes(bytes.data(), std::min(chunk, count_ - n) * element_bytes_);
      show_share(double(n) / double(count_));
    }
    store(offset, decode(&bytes[n % chunk * element_bytes_]));
    for (Axis& axis : axes) {  // count up, carrying into the slower axes
      offset += axis.stride;
      if (++axis.index < axis.size) break;
      offset -= axis.size * axis.stride;
      axis.index = 0;
    }
  }
}

std::string NpyFile::read_header(int64_t file_bytes) {
  std::string start(std::clamp<int64_t>(file_bytes, 0, magic.size() + 2), 0);
  read_bytes(start.data(), start.size());
  if (start.starts_with("PK")) {
    refuse("it is a zip archive, from torch.save or numpy.savez; use numpy.save, or ",
           how_to_unpack(name_, "FOLDER"));
  }
  if (start.starts_with('\x80')) refuse("it is pickled; use numpy.save");
  if (!start.starts_with(magic)) refuse("it is not a .npy file, or is cut short; use numpy.save");
  const int major = static_cast<unsigned char>(start[magic.size()]);
  if (start.size() < magic.size() + 2) refuse("it is cut short; save it again");
  if (major < 1 || major > 3) refuse("it has .npy version ", major, "; only 1 to 3 are known");

  constexpr int64_t longest_header = 1 << 20;
  std::array<unsigned char, 4> digits = {};
  const int length_bytes = major == 1 ? 2 : 4;
  read_bytes(digits.data(), length_bytes);
  const auto length = int64_t(unsigned_from(digits.data(), length_bytes, false));
  if (length > longest_header) refuse("its header claims ", length, " bytes; save it again");
  std::string header(length, 0);
  read_bytes(header.data(), length);
  data_start_ = std::ssize(start) + length_bytes + length;
  return header;
}

// A Python dict, which has each of its three keys once, in any order.
void NpyFile::parse_header(std::string header) {
  std::ranges::replace(header, '"', '\'');
  const char* rest = header.c_str();
  const auto accept = [&](const char* format, auto... words) {  // moves past a match, by scanf
    int length = 0;
    std::sscanf(rest, concat(" ", format, "%n").c_str(), words..., &length);
    rest += length;
    return length > 0;
  };
  const auto expect = [&](bool found) {
    if (!found) refuse("its header is damaged; save it again with numpy.save");
  };

  constexpr int most_axes = 32;
  char word[64] = {};
  bool has_order = false, has_shape = false;
  for (int n = 0; n < 3; n++) {
    expect(accept(n == 0 ? "{" : ","));
    if (accept("'descr' : [")) refuse("it holds records; save one plain array of numbers");
    if (accept("'descr' : '%63[^']'", word)) {
      parse_type(word);
    } else if (accept("'fortran_order' :")) {
      fortran_order_ = accept("True");
      expect(fortran_order_ || accept("False"));
      has_order = true;
    } else {
      expect(accept("'shape' : ("));
      while (rank() < most_axes && accept("%18[0-9]", word)) {
        dims_.push_back(std::stoll(word));
        accept("L");  // from Python 2
        if (!accept(",")) break;
      }
      expect(accept(")"));
      has_shape = true;
    }
  }
  expect(kind_ != 0 && has_order && has_shape && (accept("}") || accept(", }")));
}

// A byte order, a kind and a size, such as <f4. NumPy saves the bfloat16 of ml_dtypes and JAX as
// V2, two bytes of no kind.
void NpyFile::parse_type(const std::string& type) {
  constexpr std::array known = {"f2", "f4", "f8", "i1", "i2", "i4", "i8",
                                "u1", "u2", "u4", "u8", "b1", "V2"};
  const std::string code = type.substr(std::min(type.find_first_not_of("<>|="), type.size()));
  if (code.starts_with('O')) refuse("it holds pickled objects; save one plain array of numbers");
  if (code.starts_with('c')) refuse("it holds complex numbers; save real ones");
  if (std::ranges::find(known, code) == known.end()) {
    refuse("its type '", type,
           "' is not supported; save floats of 16 to 64 bits, integers or bools");
  }
  kind_ = code[0];
  element_bytes_ = code[1] - '0';
  big_endian_ = type[0] == '>';
}

void NpyFile::read_bytes(void* to, size_t count) const {
  if (std::fread(to, 1, count, file_.get()) == count) return;
  if (!std::ferror(file_.get())) refuse("it is cut short; save it again");
  give_up("cannot read ", name_, ": ", std::strerror(errno));
}

double NpyFile::decode(const unsigned char* bytes) const {
  const uint64_t bits = unsigned_from(bytes, element_bytes_, big_endian_);
  const int unused = 64 - 8 * element_bytes_;
  if (kind_ == 'b') return bits != 0 ? 1 : 0;
  if (kind_ == 'u') return double(bits);
  if (kind_ == 'i') return double(int64_t(bits << unused) >> unused);
  if (kind_ == 'V') return to_float(bf16{uint16_t(bits)});
  if (element_bytes_ == 2) return to_float(fp16{uint16_t(bits)});
  return element_bytes_ == 4 ? std::bit_cast<float>(uint32_t(bits)) : std::bit_cast<double>(bits);
}

bool write_npy(std::FILE* file, const Tensor& tensor, Layout layout, const Dims& dims,
               const std::atomic<int>& stop) {
  static_assert(std::endian::native == std::endian::little);
  constexpr size_t header_bytes = 256;  // room for any shape
  constexpr char text_bytes = char(header_bytes - magic.size() - 4);
  std::string header = concat(magic) + std::string{1, 0, text_bytes, 0};
  header += concat("{'descr': '<f4', 'fortran_order': False, 'shape': ", dims_text(dims), ", }");
  header = padded(header, header_bytes - 1) + "\n";
  if (std::fwrite(header.data(), header.size(), 1, file) != 1) return false;

  const auto [a, b, c, d] = axes_of(layout);
  const Shape shape = tensor.shape;
  std::vector<float> row(shape[d]);
  std::array<int, 4> at = {};
  const int64_t rows = shape[a] * shape[b] * shape[c];
  for (int64_t n = 0; n < rows && !stop; n++) {
    show_share(double(n) / double(rows));
    at[a] = int(n / shape[c] / shape[b]);
    at[b] = int(n / shape[c] % shape[b]);
    at[c] = int(n % shape[c]);
    for (at[d] = 0; at[d] < shape[d]; at[d]++) row[at[d]] = tensor.get(at[0], at[1], at[2], at[3]);
    if (std::fwrite(row.data(), sizeof(float), row.size(), file) != row.size()) return false;
  }
  return !stop;
}

}  // namespace flash::cli

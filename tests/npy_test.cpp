// The .npy reader and writer, on files as people really save them and on broken ones.
#include "tests/cases.h"
#include "tests/npy_bytes.h"

namespace flash::cli {
namespace {

using Values = std::vector<double>;

NpyFile open_bytes(const std::string& bytes) {
  File file(std::tmpfile(), std::fclose);
  std::fwrite(bytes.data(), 1, bytes.size(), file.get());
  return {"a.npy", std::move(file)};
}

void check_refused(const std::string& bytes, const char* cause) {
  CHECK_THROWS_WITH_AS(open_bytes(bytes), doctest::Contains(cause), Failure);
  CHECK_THROWS_WITH(open_bytes(bytes), doctest::Contains("a.npy: "));
}

std::string with_type(const std::string& type) {
  return npy_with_header("{'descr': " + type + ", 'fortran_order': False, 'shape': (1,)}",
                         "12345678");
}
std::string with_shape(const std::string& shape) {
  return npy_with_header("{'descr': '<f4', 'fortran_order': False, 'shape': " + shape + "}",
                         "1234");
}

TEST_CASE("npy: every version, byte order and type gives the same values") {
  for (const int version : {1, 2, 3}) {
    for (const char* order : {"<", ">"}) {
      for (const char* type : {"f2", "f4", "f8", "i1", "i2", "i4", "i8"}) {
        const Values values = {0, 1, -2, 100, -128, 5};
        const NpyFile file = open_bytes(npy({2, 3}, values, concat(order, type), false, version));
        CHECK(file.dims() == Dims{2, 3});
        CHECK(values_of(file) == values);
      }
    }
  }
  CHECK(values_of(open_bytes(npy({2}, {255, 0}, "|u1"))) == Values{255, 0});
  CHECK(values_of(open_bytes(npy({2}, {255, 0}, "|b1"))) == Values{1, 0});
  for (const char* bfloat16 : {"<V2", "|V2"}) {
    CHECK(values_of(open_bytes(npy({2}, {-1.5, 0x1p100}, bfloat16))) == Values{-1.5, 0x1p100});
  }
  CHECK(values_of(open_bytes(npy({}, {-INFINITY}, "<f2"))) == Values{-INFINITY});
}

TEST_CASE("npy: Fortran order and transposing both reorder, and together cancel") {
  const Values stored = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  CHECK(values_of(open_bytes(npy({2, 2, 3}, stored, "<f4", true))) ==
        Values{0, 4, 8, 2, 6, 10, 1, 5, 9, 3, 7, 11});
  CHECK(values_of(open_bytes(npy({2, 2, 3}, stored)), true) ==
        Values{0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11});
  CHECK(values_of(open_bytes(npy({3, 4}, stored, "<f4", true)), true) == stored);
}

TEST_CASE("npy: a file longer than the reader's buffer") {
  Values values(40'001);
  for (size_t n = 0; n < values.size(); n++) values[n] = double(n);
  CHECK(values_of(open_bytes(npy({40'001}, values, ">f8"))) == values);
}

TEST_CASE("npy: headers from other writers") {
  const std::string header = R"({"shape":(1L, 1L) ,"fortran_order":False,"descr":"=f4"})";
  CHECK(values_of(open_bytes(npy_with_header(header, encode("<f4", 7)))) == Values{7});
}

TEST_CASE("npy: what cannot be read is refused with its cause") {
  check_refused("PK\x03\x04 and so on", "python3 -m zipfile -e 'a.npy' ");
  check_refused("\x80\x04 and so on", "pickled");
  check_refused("1.0, 2.0, 3.0", "not a .npy file");
  check_refused(npy({1}, {0}, "<f4", false, 4), "version 4");
  check_refused(with_type("'|O'"), "pickled");
  check_refused(with_type("'<c8'"), "complex");
  check_refused(with_type("'|V1'"), "floats of 16 to 64 bits");
  check_refused(with_type("'<U2'"), "'<U2' is not supported");
  check_refused(with_type("[('a', '<f8')]"), "records");
  check_refused(with_shape("(250000, 1000000)"), "needs 1 TB, and it has 4 bytes");
  check_refused(with_shape("(4294967296, 4294967296)"), "cut short");
  check_refused(with_shape("(0, 3)"), "empty");
  check_refused(npy({2}) + "more", "too long");
  for (const char* shape : {"(-1,)", "(99999999999999999999,)", "(1", "1", "(1,), 'shape': (1,)"}) {
    check_refused(with_shape(shape), "header is damaged");
  }
  check_refused(npy_with_header("{'descr': '<f4', 'shape': ()}", "1234"), "header is damaged");
}

TEST_CASE("npy: a file cut short at any byte is refused") {
  const std::string whole = npy({2, 2});
  for (size_t length = 0; length < whole.size(); length++) {
    check_refused(whole.substr(0, length), "cut short");
  }
}

TEST_CASE("npy: the writer puts the axes in the layout's order") {
  Memory memory;
  const Tensor tensor = memory.tensor({1, 2, 2, 2}, Dtype::bf16);
  for (int n = 0; n < 8; n++) test::set(tensor, 0, n / 4, n / 2 % 2, n % 2, float(n));
  const auto written = [&](Layout layout) {
    File file(std::tmpfile(), std::fclose);
    REQUIRE(write_npy(file.get(), tensor, layout, {8}));
    return values_of(NpyFile("o.npy", std::move(file)));
  };
  CHECK(written(Layout::bhsd) == Values{0, 1, 2, 3, 4, 5, 6, 7});
  CHECK(written(Layout::bshd) == Values{0, 1, 4, 5, 2, 3, 6, 7});
  CHECK(written(Layout::bhds) == Values{0, 2, 1, 3, 4, 6, 5, 7});
}

}  // namespace
}  // namespace flash::cli

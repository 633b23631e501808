// Tiles and tensors that check and count each access: see toolbox.h.
#include "exercises/grader/judge.h"

namespace exercises {
namespace {

constexpr const char* ragged = "the last tile is smaller than the others, or an index is off.";

int index_of(const Tile& tile, int row, int column, Caller caller) {
  if (row < 0 || row >= tile.rows || column < 0 || column >= tile.columns) {
    fail(text("Line %d asks for element (%d, %d) of a %d × %d tile", caller.line, row, column,
              tile.rows, tile.columns),
         ragged);
  }
  return row * tile.columns + column;
}

}  // namespace

Tile::Tile(int rows, int columns) : rows(rows), columns(columns), values(size_t(rows) * columns) {}

float& Tile::operator()(int row, int column, Caller caller) {
  return values[index_of(*this, row, column, caller)];
}
float Tile::operator()(int row, int column, Caller caller) const {
  return values[index_of(*this, row, column, caller)];
}

Tile transposed(const Tile& A) {
  Tile result(A.columns, A.rows);
  for (int i = 0; i < A.rows; ++i) {
    for (int j = 0; j < A.columns; ++j) result(j, i) = A(i, j);
  }
  return result;
}

void multiply_add(Tile& C, const Tile& A, const Tile& B, Caller caller) {
  if (A.columns != B.rows || C.rows != A.rows || C.columns != B.columns) {
    fail(text("Line %d multiplies %d × %d by %d × %d, to get %d × %d", caller.line, A.rows,
              A.columns, B.rows, B.columns, C.rows, C.columns),
         "one of the two needs transposing, or they are the wrong way round.");
  }
  for (int i = 0; i < C.rows; ++i) {
    for (int j = 0; j < C.columns; ++j) {
      double sum = C(i, j);
      for (int k = 0; k < A.columns; ++k) sum += double{A(i, k)} * B(k, j);
      C(i, j) = float(sum);
    }
  }
}

Tile multiply(const Tile& A, const Tile& B, float scale, Caller caller) {
  Tile C(A.rows, B.columns);
  multiply_add(C, A, B, caller);
  for (float& value : C.values) value *= scale;
  return C;
}

Tensor::Tensor(const char* name, Tile contents)
    : rows(contents.rows), columns(contents.columns), name_(name), contents_(std::move(contents)) {}

void Tensor::require(int first, int count, int width, Caller caller) const {
  note_stack_depth();
  if (width != columns) {
    fail(text("Line %d takes %s to have %d columns, but it has %d", caller.line, name_, width,
              columns),
         "a transpose is missing, or this is the wrong tensor.");
  }
  if (first < 0 || count < 0 || first + count > rows) {
    fail(text("Line %d asks for rows [%d, %d) of %s, which has %d", caller.line, first,
              first + count, name_, rows),
         ragged);
  }
}

float Tensor::read(int row, Caller caller) const {
  require(row, 1, 1, caller);
  if (is_unwritten(contents_(row, 0))) {
    fail(text("Line %d reads %s[%d] before it is written", caller.line, name_, row),
         "that is the output.");
  }
  bytes_read_ += sizeof(float);
  return contents_(row, 0);
}

void Tensor::write(int row, float value, Caller caller) {
  require(row, 1, 1, caller);
  contents_(row, 0) = value;
}

Tile Tensor::load(int first, int count, Caller caller) const {
  require(first, count, columns, caller);
  Tile tile(count, columns);
  for (int i = 0; i < count; ++i) {
    for (int j = 0; j < columns; ++j) tile(i, j) = contents_(first + i, j);
  }
  bytes_read_ += bytes_of(tile);
  return tile;
}

Tile Tensor::load_padded(int first, Caller caller) const {
  Tile tile = load(first, std::clamp(rows - first, 1, tile_size), caller);
  tile.rows = tile_size;
  tile.values.resize(size_t{tile_size} * columns);
  return tile;
}

void Tensor::store(int first, const Tile& tile, Caller caller) {
  require(first, tile.rows, tile.columns, caller);
  std::copy(tile.values.begin(), tile.values.end(), &contents_(first, 0));
}

void Tensor::add(int first, const Tile& tile, Caller caller) {
  require(first, tile.rows, tile.columns, caller);
  for (int i = 0; i < tile.rows; ++i) {
    for (int j = 0; j < columns; ++j) contents_(first + i, j) += tile(i, j);
  }
}

// It leans on the range of a double, and so gives away nothing of exercise 3.
RunningOutput::RunningOutput(int rows, int dim)
    : sums_(size_t(rows) * dim), l_(rows), rows_(rows), dim_(dim) {}

void RunningOutput::absorb(const Tile& S, const Tile& V) {
  for (int i = 0; i < rows_; ++i) {
    for (int j = 0; j < S.columns; ++j) {
      const double weight = std::exp(double{S(i, j)});
      l_[i] += weight;
      for (int d = 0; d < dim_; ++d) sums_[i * dim_ + d] += weight * V(j, d);
    }
  }
}

Tile RunningOutput::finish() const {
  Tile O(rows_, dim_);
  for (int i = 0; i < rows_; ++i) {
    for (int d = 0; d < dim_ && l_[i] != 0; ++d) O(i, d) = float(sums_[i * dim_ + d] / l_[i]);
  }
  return O;
}

}  // namespace exercises

// Tiles and tensors that check and count each access: see toolbox.h.
#include "exercises/grader/trials.h"

namespace exercises {
namespace {

constexpr const char* ragged = "the last tile is smaller than the others, or an index is off.";

int index_of(const Tile& tile, int row, int column, Caller caller) {
  record_stack_depth();
  if (row < 0 || row >= tile.rows || column < 0 || column >= tile.columns) {
    fail(concat("Line ", caller.line, " asks for element (", row, ", ", column, ") of a ",
                tile.rows, " × ", tile.columns, " tile"),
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
    fail(concat("Line ", caller.line, " multiplies ", A.rows, " × ", A.columns, " by ", B.rows,
                " × ", B.columns, ", to get ", C.rows, " × ", C.columns),
         "one of the two needs transposing, or they are the wrong way round.");
  }
  multiplied_infinity |= std::ranges::count(A.values, INFINITY) > 0;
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
  record_stack_depth();
  if (width != columns) {
    fail(concat("Line ", caller.line, " takes ", name_, " to have ", width, " columns, but it has ",
                columns),
         "a transpose is missing, or this is the wrong tensor.");
  }
  if (first < 0 || count < 0 || first + count > rows) {
    fail(concat("Line ", caller.line, " asks for rows [", first, ", ", first + count, ") of ",
                name_, ", which has ", rows),
         ragged);
  }
}

float Tensor::read(int row, Caller caller) const {
  require(row, 1, 1, caller);
  if (is_unwritten(contents_(row, 0))) {
    fail(concat("Line ", caller.line, " reads ", name_, "[", row, "] before it is written"),
         "an output is read in place of an input.");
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
  if (first >= rows) {
    fail(concat("Line ", caller.line, " loads from row ", first, " of ", name_, ", which has ",
                rows),
         "the loop runs too far. key_end is one past the last visible key, and at most seq_k.");
  }
  Tile tile = load(first, std::min(rows - first, tile_size), caller);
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

// It keeps every score until the end, and so gives away nothing of exercise 3.
RunningOutput::RunningOutput(int rows, int dim) : S_transposed_(0, rows), V_(0, dim) {
  made_running_output = true;
}

void RunningOutput::absorb(const Tile& S, const Tile& V, Caller caller) {
  if (S.rows != S_transposed_.columns || S.columns > V.rows || V.columns != V_.columns) {
    fail(concat("Line ", caller.line, " absorbs an S of ", S.rows, " × ", S.columns,
                " with a V of ", V.rows, " × ", V.columns),
         "S must keep its shape: a row for each query, and a column for each row of V.");
  }
  for (int j = 0; j < S.columns; ++j) {
    for (int i = 0; i < S.rows; ++i) S_transposed_.values.push_back(S(i, j));
    for (int d = 0; d < V.columns; ++d) V_.values.push_back(V(j, d));
  }
  S_transposed_.rows = V_.rows += S.columns;
}

Tile RunningOutput::finish() const {
  return multiply(softmax_of_rows(transposed(S_transposed_)).P, V_);
}

}  // namespace exercises

// How the reference reads tensors, and its arithmetic on their rows.
#include <algorithm>

#include "support/check/reference.h"
#include "support/cpu/parallel.h"

namespace flash::reference {

// The meaning of each of a 16-bit format's 65,536 patterns.
static Floats all_values(int fraction_bits, int exponent_bias) {
  const int one = 1 << fraction_bits, sign = 1 << 15;
  Floats values(size_t{2} * sign);
  for (int bits = 0; bits < sign; bits++) {
    const int exponent = bits / one, fraction = bits % one;
    const int power = std::max(exponent, 1) - exponent_bias - fraction_bits;
    values[bits] = std::ldexp(float(exponent == 0 ? fraction : one + fraction), power);
    if (exponent > 2 * exponent_bias) values[bits] = fraction == 0 ? INFINITY : NAN;
    values[sign + bits] = -values[bits];
  }
  return values;
}

static const Floats& values_of(Dtype dtype) {
  static const Floats bf16 = all_values(7, 127), fp16 = all_values(10, 15);
  return dtype == Dtype::bf16 ? bf16 : fp16;
}

double Group::bias(Position row, int j) const {
  if (p.bias.data) return element<float>(p.bias, row, j);
  return p.bias16.data ? values_of(p.dtype)[element<uint16_t>(p.bias16, row, j)] : 0;
}

double Group::dLSE(int64_t i) const {
  return g.d_lse ? g.d_lse[(int64_t{batch} * p.kv_heads + kv_head) * std::ssize(Q) + i] : 0;
}

Floats read_row(Input view, Dtype dtype, Position at, int columns) {
  Floats row(view.data ? columns : 0);
  const Floats& values = values_of(dtype);
  for (int c = 0; c < std::ssize(row); c++) {
    row[c] =
        dtype == Dtype::fp32 ? element<float>(view, at, c) : values[element<uint16_t>(view, at, c)];
  }
  return row;
}

// This group's heads of a tensor, one above another.
Matrix Group::read(Input view, int its_heads, int length) const {
  Matrix rows(size_t(its_heads) * length);
  for (size_t n = 0; n < rows.size(); n++) {
    const Position at = {batch, kv_head * its_heads + int(n / length), int(n % length)};
    rows[n] = read_row(view, p.dtype, at, p.dim);
  }
  return rows;
}

static double dot_loop(const float* x, const float* y, size_t size) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t c = 0; c < size; c++) sum += double{x[c]} * y[c];
  return sum;
}
double dot(const Floats& x, const Floats& y) {
  return cpu::vectorised<dot_loop>(x.data(), y.data(), x.size());
}

static void add_loop(double* sum, double factor, const float* x, size_t size) {
#pragma omp simd
  for (size_t c = 0; c < size; c++) sum[c] += factor * x[c];
}
void add_multiple(Vector& sum, double factor, const Floats& x) {
  cpu::vectorised<add_loop>(sum.data(), factor, x.data(), x.size());
}

}  // namespace flash::reference

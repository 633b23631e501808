// Attention by definition. It judges every other rung, so it borrows nothing from them: not their
// mask logic, and not even their way of reading a 16-bit number.
//
//   S = scale Q Kᵀ + bias     dP = dO Vᵀ                       dQ = scale dS K
//   P = softmax(S)            dS = P ∘ (dP - rowsum(P ∘ dP))   dK = scale dSᵀ Q
//   O = P V                                                    dV = Pᵀ dO
#include "reference.h"

#include <algorithm>
#include <array>
#include <bit>

namespace flash::reference {
namespace {

// ---- Numbers ----

struct Format {
  int fraction_bits, exponent_bias;
};
constexpr Format bf16_format = {7, 127}, fp16_format = {10, 15}, fp32_format = {23, 127};

// The meaning of each of a 16-bit format's 65,536 patterns.
std::vector<float> all_values(Format format) {
  const int one = 1 << format.fraction_bits, sign = 1 << 15;
  std::vector<float> values(size_t{2} * sign);
  for (int bits = 0; bits < sign; bits++) {
    const int exponent = bits / one, fraction = bits % one;
    const int power = std::max(exponent, 1) - format.exponent_bias - format.fraction_bits;
    values[bits] = std::ldexp(float(exponent == 0 ? fraction : one + fraction), power);
    if (exponent > 2 * format.exponent_bias) values[bits] = fraction == 0 ? INFINITY : NAN;
    values[sign + bits] = -values[bits];
  }
  return values;
}

// Rounds to the dtype, or for `exact` leaves alone. Nothing overflows.
class Rounding {
 public:
  Rounding(Dtype dtype, Precision precision) : exact_(precision == Precision::exact) {
    const Format format = std::array{bf16_format, fp16_format, fp32_format}[int(dtype)];
    smallest_normal_ = std::ldexp(1.0, 1 - format.exponent_bias);
    lever_ = std::ldexp(1.5, 52 - format.fraction_bits);
  }
  // Doubles near `big` are as far apart as the dtype's numbers near x, so adding it rounds x.
  double operator()(double x) const {
    if (exact_ || !std::isfinite(x)) return x;
    constexpr uint64_t exponent_field = 0x7ffULL << 52;
    const auto power_of_two = std::bit_cast<double>(std::bit_cast<uint64_t>(x) & exponent_field);
    const double big = std::max(power_of_two, smallest_normal_) * lever_;
    return (x + big) - big;
  }
  void all(Vector& values) const { std::ranges::transform(values, values.begin(), *this); }

 private:
  bool exact_;
  double smallest_normal_, lever_;
};

template <class T>
int64_t offset(const View<T>& view, Position at, int column) {
  return at.batch * view.batch + at.head * view.head + at.index * view.row + column * view.column;
}

// Widens one row of a tensor into `row`, and returns that.
template <class T>
const Vector& load(const View<T>& view, Dtype dtype, Position at, Vector& row) {
  static const std::vector<float> bf16 = all_values(bf16_format), fp16 = all_values(fp16_format);
  const int64_t start = offset(view, at, 0), size = std::ssize(row);
  if (dtype == Dtype::fp32) {
    const float* values = static_cast<const float*>(view.data) + start;
    for (int64_t c = 0; c < size; c++) row[c] = values[c * view.column];
  } else {
    const uint16_t* patterns = static_cast<const uint16_t*>(view.data) + start;
    const float* meaning = (dtype == Dtype::bf16 ? bf16 : fp16).data();
    for (int64_t c = 0; c < size; c++) row[c] = meaning[patterns[c * view.column]];
  }
  return row;
}

double dot(const Vector& x, const Vector& y) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (size_t c = 0; c < x.size(); c++) sum += x[c] * y[c];
  return sum;
}

void add_multiple(Vector& sum, double factor, const Vector& x) {
#pragma omp simd
  for (size_t c = 0; c < x.size(); c++) sum[c] += factor * x[c];
}

// ---- Who sees what ----

bool same_sequence(const Attention& p, int i, int j) {
  const int32_t* starts = p.cu_seqlens_q;
  const int64_t next = std::upper_bound(starts, starts + p.sequences + 1, i) - starts;
  if (next == 0 || next > p.sequences) return false;
  if (j < p.cu_seqlens_k[next - 1] || j >= p.cu_seqlens_k[next]) return false;
  return !p.causal || p.cu_seqlens_k[next] - j >= starts[next] - i;
}

bool ranges_hide(const Attention& p, Position key, int i) {
  const auto c = [&](int column) { return p.ranges.data[offset(p.ranges, key, column)]; };
  if (p.range_columns == 1) return i >= c(0);
  if (p.range_columns == 2) return p.causal ? c(0) <= i && i < c(1) : i >= c(0) || i < c(1);
  return (c(0) <= i && i < c(1)) || (c(2) <= i && i < c(3));
}

double bias(const Attention& p, Position row, int j) {
  return p.bias.data ? p.bias.data[offset(p.bias, row, j)] : 0;
}

template <class Problem>
bool causal_or_bool_mask_hides(const Problem& p, Position row, int j) {
  if (p.causal && j > row.index + (p.seq_k - p.seq)) return true;
  return p.hidden.data && p.hidden.data[offset(p.hidden, row, j)];
}

bool sees(const Attention& p, Position row, Position key) {
  if (p.cu_seqlens_q) return same_sequence(p, row.index, key.index);
  if (causal_or_bool_mask_hides(p, row, key.index)) return false;
  if (p.ranges.data && ranges_hide(p, key, row.index)) return false;
  return bias(p, row, key.index) != -INFINITY;
}

// ---- The definitions ----

// Turns scores into probabilities. A row with nothing above -inf becomes zeros.
RowSums softmax_in_place(Vector& scores, const Rounding& round) {
  double max = -INFINITY, sum = 0;
  for (const double s : scores) max = std::isnan(s) ? s : std::max(max, s);
  if (max == -INFINITY) {
    std::ranges::fill(scores, 0);
    return {};
  }
  for (double& s : scores) s = std::exp(s - max);
  for (const double e : scores) sum += e;
  for (double& e : scores) e = round(e / sum);
  return {.max = max, .log_sum = std::log(sum)};
}

double norm_of_product(const Vector& x, const Vector& y) {
  double sum = 0;
  for (size_t c = 0; c < x.size(); c++) sum += (x[c] * y[c]) * (x[c] * y[c]);
  return std::sqrt(sum);
}

}  // namespace

Row attend(const Attention& p, const Gradients& g, Position row, Precision precision) {
  const Rounding round(p.dtype, precision);
  Vector q(p.dim), k(p.dim), v(p.dim), d_o(p.dim);
  load(p.q, p.dtype, row, q);
  if (g.d_o.data) load(g.d_o, p.dtype, row, d_o);

  std::vector<Position> keys;
  Vector P, dP;
  for (int j = 0; j < p.seq_k; j++) {
    const Position key = {row.batch, row.head / (p.heads / p.kv_heads), j};
    if (!sees(p, row, key)) continue;
    keys.push_back(key);
    P.push_back(round(p.scale * dot(q, load(p.k, p.dtype, key, k)) + bias(p, row, j)));
  }
  Row result = {softmax_in_place(P, round), Vector(p.dim), Vector(p.dim), Vector(p.dim)};
  for (size_t n = 0; n < keys.size(); n++) {
    add_multiple(result.o, P[n], load(p.v, p.dtype, keys[n], v));
    dP.push_back(round(dot(d_o, v)));
  }
  round.all(result.o);
  if (!g.d_o.data) return result;

  result.sums.delta = dot(P, dP);
  result.sums.delta_spread = norm_of_product(d_o, result.o);
  for (size_t n = 0; n < keys.size(); n++) {
    const double dS = round(P[n] * (dP[n] - result.sums.delta));
    add_multiple(result.dq, p.scale * dS, load(p.k, p.dtype, keys[n], k));
    add_multiple(result.mean_key, P[n], k);
  }
  round.all(result.dq);
  return result;
}

RowSums borrow_sums(const Attention& p, const Gradients& g, Position row) {
  Vector o(p.dim), d_o(p.dim);
  load(p.o, p.dtype, row, o);
  load(g.d_o, p.dtype, row, d_o);
  const double lse = p.lse[(int64_t{row.batch} * p.heads + row.head) * p.seq + row.index];
  return {lse, 0, dot(d_o, o), norm_of_product(d_o, o), true};
}

Key key_gradients(const Attention& p, const Gradients& g, Position key,
                  std::span<const RowSums> rows, Precision precision) {
  const Rounding round(p.dtype, precision);
  Vector q(p.dim), k(p.dim), v(p.dim), d_o(p.dim);
  load(p.k, p.dtype, key, k);
  load(p.v, p.dtype, key, v);

  Key result = {Vector(p.dim), Vector(p.dim), Vector(p.dim)};
  const int first_head = key.head * (p.heads / p.kv_heads);
  for (int64_t n = 0; n < std::ssize(rows); n++) {
    const Position row = {key.batch, first_head + int(n / p.seq), int(n % p.seq)};
    const RowSums& sums = rows[n];
    if (!sees(p, row, key) || sums.max == -INFINITY) continue;
    const double S = p.scale * dot(load(p.q, p.dtype, row, q), k) + bias(p, row, key.index);
    const double P = round(std::exp((sums.borrowed ? S : round(S)) - sums.max - sums.log_sum));
    const double dP = round(dot(load(g.d_o, p.dtype, row, d_o), v));
    const double dS = round(P * (dP - sums.delta));
    add_multiple(result.dv, P, d_o);
    add_multiple(result.dk, p.scale * dS, q);
    for (double& x : q) x *= x;
    add_multiple(result.dk_variance, (P * sums.delta_spread) * (P * sums.delta_spread), q);
  }
  round.all(result.dk);
  round.all(result.dv);
  return result;
}

// y = softmax(scale x), and dx = scale y ∘ (dy - y · dy).
SoftmaxRow softmax(const Softmax& p, const SoftmaxGradients& g, Position row, Precision precision) {
  const Rounding round(p.dtype, precision);
  Vector y(p.seq_k), dy(p.seq_k), dx(p.seq_k);
  load(p.x, p.dtype, row, y);
  for (int j = 0; j < p.seq_k; j++) {
    y[j] = causal_or_bool_mask_hides(p, row, j) ? -INFINITY : round(p.scale * y[j]);
  }
  softmax_in_place(y, round);
  if (!g.dy.data) return {y, dx};

  load(g.dy, p.dtype, row, dy);
  for (int j = 0; j < p.seq_k; j++) dy[j] = y[j] == 0 ? 0 : dy[j];  // hidden, even if infinite
  const double delta = dot(y, dy);
  for (int j = 0; j < p.seq_k; j++) dx[j] = round(p.scale * y[j] * (dy[j] - delta));
  return {y, dx};
}

}  // namespace flash::reference

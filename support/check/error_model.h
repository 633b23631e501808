// How far rounding can move each row of a correct result. docs/checking.md derives it.
// Every limit comes from the reference's float64 values alone.
#pragma once
#include <algorithm>

#include "support/check/reference.h"

namespace flash::reference {

inline double square(double x) { return x * x; }

// ‖x‖₂. It leaves out NaNs and infinities, which must never raise a limit.
double norm(const auto& values) {
  double sum = 0;
  for (const double x : values) sum += std::isfinite(x) ? x * x : 0;
  return std::sqrt(sum);
}

inline Vector row_norms(const Matrix& matrix) {
  Vector norms;
  for (const Floats& row : matrix) norms.push_back(norm(row));
  return norms;
}

// The relative error of n products summed in fp32. Each product may be made of three TF32s, and a
// sum kept in four parts may lose 2⁻²⁴ in the same direction at every step.
constexpr double fp32_error(double n) { return 0x1p-19 + 0x1p-26 * n; }

// Rounding to a dtype has a relative error, and an absolute one where numbers underflow.
struct Rounding {
  double unit, tiny;
  double exp_error;  // 16 bits need no better exp than a cubic polynomial, and some kernels use one

  double operator()(double x) const { return unit * std::fabs(x) + std::min(std::fabs(x), tiny); }
};
inline constexpr Rounding roundings[] = {// in Dtype's order
                                         {0x1p-8, 0x1p-110, 0x1p-13},
                                         {0x1p-11, 0x1p-25, 0x1p-13},
                                         {fp32_error(0), 0x1p-110, 0}};

// The error of a sum, from the size of each term and the bound on each error in it.
struct SumError {
  double count = 0, terms = 0, errors = 0, squares = 0;

  void add(double term, auto... bounds) {
    count++;
    terms += std::fabs(term);
    errors += (std::fabs(bounds) + ...);
    squares += (square(bounds) + ...);
  }
  // Independent errors, each uniform within ±a, exceed 4 √Σa² with a probability of 10⁻¹⁰.
  double scattered() const { return 4 * std::sqrt(squares); }
  // Equal terms round alike, so the errors may also line up as much as the terms do.
  double aligned(double sum) const {
    return (terms > 0 ? std::fabs(sum) / terms * errors : 0) + fp32_error(count) * std::fabs(sum);
  }
  double limit(double sum) const { return scattered() + aligned(sum); }
};

// Scaling a score and adding its bias each round it in fp32.
inline double score_rounding(double S) { return S == -INFINITY ? 0 : 0x1p-23 * std::fabs(S); }

// How far P = exp(S - LSE) moves if its exponent is off by `error`.
inline double weight_error(const Score& x, const RowStats& stats, double error) {
  if (error < 0x1p-6) return x.P * error;
  return x.S == -INFINITY ? 0 : std::min(std::exp(x.S - stats.lse() + error), 1.0);
}

// LSE moves by the mean error of its scores, by the error of its sum, and by four roundings.
inline double lse_limit(const Row& row, double from_scores) {
  return from_scores + fp32_error(row.scores.size()) + 2 * score_rounding(row.stats.lse());
}

struct RowLimits {
  double o = 0, lse = 0, dq = 0;
  double delta = 0, o_along_any = 0;  // for the keys: δ's error, and O's in any one direction
};
struct KeyLimits {
  double dk = 0, dv = 0;
};

struct GroupLimits {
  const Group& group;
  int dim = group.p.dim;
  double scale = std::fabs(group.p.scale), root_dim = std::sqrt(dim);
  double dot_unit = fp32_error(dim), term_unit = dot_unit / root_dim;
  Rounding rounding = roundings[int(group.p.dtype)];
  Vector q = row_norms(group.Q), k = row_norms(group.K), v = row_norms(group.V);
  Vector d_o = row_norms(group.dO);

  RowLimits of(int64_t i, const Row& row) const {
    if (row.stats.max == -INFINITY) return {};
    const bool backward = group.g.d_o.data && row.stats.has_gradient();
    SumError o, dq, delta_from_p, delta_from_o;
    double from_scores = 0, from_dp = 0, delta = 0;
    Vector mean_key(dim);
    for (const Score& x : row.scores) {
      const double s_error = score_error(x), p_error = weight_error(x, row.stats, s_error);
      from_scores += x.P * s_error;
      o.add(x.P * v[x.j], p_error * v[x.j], rounding(x.P) * v[x.j]);
      if (!backward) continue;
      from_dp += x.P * dp_error(x);
      delta_from_p.add(x.P * x.dP, p_error * x.dP, rounding(x.P) * x.dP);
      add_ds(dq, x, row.stats, p_error, k[x.j]);
      add_multiple(mean_key, x.P, group.K[x.j]);
    }
    const double from_l = fp32_error(o.count) * norm(row.o);  // O is divided by a sum, too
    RowLimits limits = {.o = stored(o, row.o) + from_l, .lse = lse_limit(row, from_scores)};
    if (!backward) return limits;

    // A kernel takes δ = dO · O from the O that it stored, which has P's errors and its own.
    for (int c = 0; c < dim; c++) {
      delta += group.dO[i][c] * row.o[c];
      delta_from_o.add(group.dO[i][c] * row.o[c], group.dO[i][c] * rounding(row.o[c]));
    }
    const double aligned = delta_from_p.aligned(delta) + delta_from_o.aligned(delta) + from_dp;
    const double scattered = std::hypot(delta_from_p.scattered(), delta_from_o.scattered());
    limits.delta = std::hypot(aligned, scattered / 4);
    limits.o_along_any = limits.o - o.scattered() * (1 - 1 / root_dim) + 2 * dot_unit * norm(row.o);
    // The errors of LSE and δ are common to the row. δ's moves dQ along the mean key, P K.
    limits.dq = stored(dq, row.dq) + std::expm1(limits.lse) * norm(row.dq) +
                scale * (aligned + scattered) * norm(mean_key);
    return limits;
  }

  KeyLimits of(const Key& key, std::span<const RowStats> stats,
               std::span<const RowLimits> rows) const {
    if (key.scores.empty()) return {};
    SumError dv, dk;
    double weight = 0, o_error = 0;
    Vector queries(dim);
    for (const Score& x : key.scores) {
      const double p_error = weight_error(x, stats[x.i], score_error(x) + rows[x.i].lse);
      dv.add(x.P * d_o[x.i], p_error * d_o[x.i], rounding(x.P) * d_o[x.i]);
      add_ds(dk, x, stats[x.i], p_error, q[x.i]);
      dk.squares += square(scale * x.P * rows[x.i].delta * q[x.i]);
      weight += x.P;
      o_error += x.P * rows[x.i].o_along_any;
      add_multiple(queries, x.P, group.Q[x.i]);
    }
    // Rows with nearly the same O share its error e, which moves dK by scale (dV · e) mean(Q).
    const double shared = weight > 0 ? (o_error / weight) * (norm(queries) / weight) : 0;
    return {stored(dk, key.dk) + scale * norm(key.dv) * shared, stored(dv, key.dv)};
  }

  // The limit of a sum once it has been rounded to the dtype.
  double stored(const SumError& error, const Vector& sum) const {
    return error.limit(norm(sum)) + rounding.unit * norm(sum) + rounding.tiny * root_dim;
  }

  // A dot product's partial sums are about as large as its value plus the norm of its terms.
  double dot_error(double value, double norms) const {
    return std::isfinite(value) ? dot_unit * std::fabs(value) + term_unit * norms : 0;
  }
  double score_error(const Score& x) const {
    return dot_error(x.QK, scale * q[x.i] * k[x.j]) + score_rounding(x.S) + rounding.exp_error;
  }
  double dp_error(const Score& x) const { return dot_error(x.dP, d_o[x.i] * v[x.j]); }

  // One term of dQ or dK: scale dS times a vector whose norm is `size`. dS may be made from the
  // rounded P, and may itself be rounded before the scale or after it.
  void add_ds(SumError& sum, const Score& x, const RowStats& stats, double p_error,
              double size) const {
    const double scaled = scale * size, slope = (x.dP - stats.delta) * scaled;
    sum.add(x.dS * scaled, p_error * slope, rounding(x.P) * slope, x.P * dp_error(x) * scaled,
            std::max(rounding(x.dS) * scaled, rounding(scale * x.dS) * size));
  }
};

// Softmax's results are not sums over a row, so each element has a limit of its own.
struct SoftmaxLimits {
  Vector y, dx;

  SoftmaxLimits(const Softmax& p, const Row& row) {
    const Rounding rounding = roundings[int(p.dtype)];
    double from_scores = 0;
    for (const Score& x : row.scores) from_scores += x.P * score_rounding(x.S);
    const double common = lse_limit(row, from_scores);
    SumError delta;
    for (const Score& x : row.scores) {
      const double error = weight_error(x, row.stats, score_rounding(x.S) + common);
      y.push_back(error + 2 * rounding(x.P + error));  // exp(S - max) may be rounded, and then y
      delta.add(x.P * x.dP, error * x.dP, rounding(x.P) * x.dP);
    }
    const double delta_limit = delta.limit(row.stats.delta), scale = std::fabs(p.scale);
    for (const Score& x : row.scores) {
      const double ds = y[x.j] * std::fabs(x.dP - row.stats.delta) + (x.P + y[x.j]) * delta_limit;
      dx.push_back(scale * ds + 2 * rounding(scale * (std::fabs(x.dS) + ds)));
      if (x.S == -INFINITY) y[x.j] = dx[x.j] = 0;
    }
  }
};

}  // namespace flash::reference

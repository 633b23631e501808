// How far rounding can move each row of a correct result. docs/checking.md derives it.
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

inline double largest(const Vector& norms) { return norms.empty() ? 0 : std::ranges::max(norms); }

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
  bool loose = false;

  double operator()(double x) const { return unit * std::fabs(x) + std::min(std::fabs(x), tiny); }
  // The relative error of a sum. A loose one is rounded to the dtype after every 16 terms.
  double of_sum(double n) const {
    return fp32_error(n) + (loose ? unit * std::max(1.0, std::sqrt(n / 16)) : 0);
  }
};

inline Rounding rounding_for(Dtype dtype, bool loose = false) {
  if (dtype == Dtype::fp32 && !loose) return {fp32_error(0), 0x1p-110, 0};
  if (dtype == Dtype::bf16) return {0x1p-8, 0x1p-110, 0x1p-13, loose};
  return {0x1p-11, 0x1p-25, 0x1p-13, loose};
}

// A row's limit, in two parts. Only the aligned one can push all rows the same way.
struct Limit {
  double aligned = 0, scattered = 0;

  double total() const { return aligned + scattered; }
};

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
  double aligned(double sum, const Rounding& rounding) const {
    const double share = terms > 0 ? std::fabs(sum) / terms : 0;  // errors / terms could overflow
    return errors * share + rounding.of_sum(count) * std::fabs(sum);
  }
};

// Scaling a score and adding its bias each round it in fp32.
inline double score_rounding(double S) { return S == -INFINITY ? 0 : 0x1p-23 * std::fabs(S); }

// Beside an LSE this large, fp32 has too few bits left for log Σ exp, so LSE alone cannot give P.
inline bool is_huge(double lse) { return std::fabs(lse) >= 0x1p17; }

// How far P = exp(S - LSE) moves if its exponent is off by `error`.
inline double weight_error(const Score& x, const RowStats& stats, double error) {
  if (error < 0x1p-6) return x.P * error;
  if (x.S == -INFINITY) return 0;
  return std::min(std::exp(x.S - stats.max - stats.log_sum + error) - x.P, 1.0);
}

// LSE moves by the error of its sum of exponentials, and by four roundings.
inline double lse_limit(double lse, double from_sum) { return from_sum + 2 * score_rounding(lse); }

struct RowLimits {
  Limit o, dq;
  double lse = 0;
  // For the keys: the errors of δ, of the exponent of every P, and of O in any one direction.
  double delta = 0, exponent = 0, o_along_any = 0;
};
struct KeyLimits {
  Limit dk, dv;
};

struct GroupLimits {
  const Group& group;
  Rounding rounding;
  int dim = group.p.dim;
  double scale = std::fabs(group.p.scale), root_dim = std::sqrt(dim);
  double dot_unit = rounding.of_sum(dim), term_unit = dot_unit / root_dim;
  Vector q = row_norms(group.Q), k = row_norms(group.K), v = row_norms(group.V);
  Vector d_o = row_norms(group.dO);
  double largest_k = largest(k), largest_v = largest(v);

  RowLimits of(int64_t i, const Row& row) const {
    if (row.stats.sees_nothing()) return {};
    const bool backward = group.g.d_o.data;
    SumError o, dq, delta_from_p, delta_from_o;
    double from_scores = 0, from_dp = 0, delta = 0;
    Vector mean_key(dim);
    for (const Score& x : row.scores) {
      const double p_error = weight_error(x, row.stats, score_error(x, row.stats));
      from_scores += p_error;
      o.add(x.P * v[x.j], p_error * v[x.j], rounding(x.P) * v[x.j]);
      if (!backward) continue;
      from_dp += x.P * dp_error(x);
      delta_from_p.add(x.P * x.dP, p_error * x.dP, rounding(x.P) * x.dP);
      add_ds(dq, x, row.stats, p_error, k[x.j]);
      add_multiple(mean_key, x.P, group.K[x.j]);
    }
    const double from_l = rounding.of_sum(o.count), lse = row.stats.lse();
    RowLimits limits = {.o = stored(o, row.o), .lse = lse_limit(lse, from_scores + from_l)};
    limits.o.aligned += from_l * norm(row.o);  // O is divided by a sum, too
    limits.exponent = is_huge(lse) ? from_scores + from_l : limits.lse;
    if (rounding.loose) limits.lse *= 3;  // as a loose sum's error is typical, and not a bound
    if (!backward) return limits;

    // A kernel takes δ = dO · O from the O that it stored, which has P's errors and its own.
    for (int c = 0; c < dim; c++) {
      delta += group.dO[i][c] * row.o[c];
      delta_from_o.add(group.dO[i][c] * row.o[c], group.dO[i][c] * rounding(row.o[c]));
    }
    const double aligned =
        delta_from_p.aligned(delta, rounding) + delta_from_o.aligned(delta, rounding) + from_dp;
    const double scattered = std::hypot(delta_from_p.scattered(), delta_from_o.scattered());
    limits.delta = std::hypot(aligned, scattered / 4);
    limits.o_along_any =
        limits.o.aligned + limits.o.scattered / root_dim + 2 * dot_unit * norm(row.o);
    // The errors of LSE and δ are common to the row. δ's moves dQ along the mean key, P K.
    limits.dq = stored(dq, row.dq);
    limits.dq.aligned += std::expm1(std::min(limits.exponent, 16.0)) * norm(row.dq);
    limits.dq.scattered += scale * (aligned + scattered) * norm(mean_key);
    return limits;
  }

  // What the keys need of a row of which only a kernel's O and LSE are known. The largest key and
  // value stand in for those that it sees.
  RowLimits estimate(int64_t i, double lse, const Floats& o) const {
    const double largest_qk = scale * q[i] * largest_k, count = group.p.seq_k;
    const double from_sum = dot_error(largest_qk, largest_qk) + rounding.exp_error +
                            score_rounding(std::fabs(lse) + std::log(count)) +
                            rounding.of_sum(count);
    // O's error is partly relative to O, and partly as if each element had one of its own.
    const double relative = 2 * (from_sum + rounding.unit + dot_unit) + count * rounding.tiny;
    const double element = relative * largest_v / root_dim + rounding.tiny;
    return {.delta = relative * std::fabs(dot(group.dO[i], o)) + d_o[i] * element,
            .exponent = lse_limit(lse, from_sum),
            .o_along_any = relative * norm(o) + 2 * element};
  }

  KeyLimits of(const Key& key, std::span<const RowStats> stats,
               std::span<const RowLimits> rows) const {
    if (key.scores.empty()) return {};
    SumError dv, dk;
    double weight = 0, o_error = 0;
    Vector queries(dim);
    for (const Score& x : key.scores) {
      const double error = score_error(x, stats[x.i]) + rows[x.i].exponent;
      const double p_error = weight_error(x, stats[x.i], error);
      dv.add(x.P * d_o[x.i], p_error * d_o[x.i], rounding(x.P) * d_o[x.i]);
      add_ds(dk, x, stats[x.i], p_error, q[x.i]);
      dk.squares += square(scale * x.P * rows[x.i].delta * q[x.i]);
      weight += x.P;
      o_error += x.P * rows[x.i].o_along_any;
      add_multiple(queries, x.P, group.Q[x.i]);
    }
    // Rows with nearly the same O share its error e, which moves dK by scale (dV · e) mean(Q).
    const double shared = weight > 0 ? (o_error / weight) * (norm(queries) / weight) : 0;
    KeyLimits limits = {stored(dk, key.dk), stored(dv, key.dv)};
    limits.dk.scattered += scale * norm(key.dv) * shared;
    return limits;
  }

  // The limit of a sum once it has been rounded to the dtype. PyTorch's CPU kernel also rounds
  // partial sums, which matters where they underflow.
  Limit stored(const SumError& error, const Vector& sum) const {
    const double size = norm(sum), underflow = rounding.tiny * std::sqrt(1 + error.count / 16);
    return {error.aligned(size, rounding) + rounding.unit * size + underflow * root_dim,
            error.scattered()};
  }

  // A dot product's partial sums are about as large as its value plus the norm of its terms.
  double dot_error(double value, double norms) const {
    return std::isfinite(value) ? dot_unit * std::fabs(value) + term_unit * norms : 0;
  }
  // Scores that a row's largest bias absorbs are all equal to it, however a kernel rounds them.
  double score_error(const Score& x, const RowStats& stats) const {
    const double from_dot = dot_error(x.QK, scale * q[x.i] * k[x.j]);
    const bool absorbed =
        x.S == stats.max && is_huge(x.S) && std::fabs(x.QK) + from_dot < 0x1p-25 * std::fabs(x.S);
    return rounding.exp_error + (absorbed ? 0 : from_dot + score_rounding(x.S));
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
    const Rounding rounding = rounding_for(p.dtype);
    double from_scores = 0;
    for (const Score& x : row.scores) from_scores += x.P * score_rounding(x.S);
    const double common = lse_limit(row.stats.lse(), from_scores + fp32_error(p.seq_k));
    SumError delta;
    for (const Score& x : row.scores) {
      const double error = weight_error(x, row.stats, score_rounding(x.S) + common);
      y.push_back(error + 2 * rounding(x.P + error));  // exp(S - max) may be rounded, and then y
      delta.add(x.P * x.dP, error * x.dP, rounding(x.P) * x.dP);
    }
    const double delta_limit = delta.scattered() + delta.aligned(row.stats.delta, rounding);
    const double scale = std::fabs(p.scale);
    for (const Score& x : row.scores) {
      const double ds = y[x.j] * std::fabs(x.dP - row.stats.delta) + (x.P + y[x.j]) * delta_limit;
      dx.push_back(scale * ds + 2 * rounding(scale * (std::fabs(x.dS) + ds)));
      if (x.S == -INFINITY) y[x.j] = dx[x.j] = 0;
    }
  }
};

}  // namespace flash::reference

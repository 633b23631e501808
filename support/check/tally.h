// Compares one result with the reference, row by row and as a whole, and describes what is wrong.
#pragma once
#include <cfloat>
#include <numeric>
#include <utility>

#include "support/check/check.h"
#include "support/check/error_model.h"

namespace flash::reference {

struct RowVerdict {
  double error = 0, limit = 0, got = 0, right = 0;
  int column = 0;  // of the worst element, whose two values those are
  Position at;
  double factor = NAN;  // if the row is wrong, but is this multiple of the right one
  bool from_diagonal = false;

  double ratio() const { return error == 0 ? 0 : error / limit; }
};

double inner(const auto& x, const auto& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}
bool are_parallel(const auto& x, const auto& y) {  // a few numbers could be so by chance
  return x.size() >= 8 && std::fabs(inner(x, y)) > 0.9 * norm(x) * norm(y);
}

// A row's error along the row itself, and its limit. Each is weighted by ‖row‖ / limit², so that
// sums of them fit a factor to many rows by least squares.
struct Stretch {
  Position at;
  double size = 0, error = 0;
  Limit limit;
};

// One result, and what has been found in it so far.
struct Tally {
  const char* name;
  Candidate candidate;
  Dtype precision;
  int columns, heads, rows, other_length;  // the rows of dK and dV are keys
  std::string noun = "row";
  int64_t compared = 0, vague = 0;
  RowVerdict worst;
  std::vector<RowVerdict> wrong;
  std::vector<Stretch> stretches;

  Floats read(Position at) const { return read_row(candidate.view, candidate.dtype, at, columns); }

  // NaN is right only where the reference has it, and infinity where the dtype overflows.
  double distance(double got, double right, double limit) const {
    if (std::isnan(right) && got == 0 && limit == 0) return 0;  // hidden, in a row of NaN
    if (std::isnan(right)) return std::isfinite(got) ? INFINITY : 0;
    if (std::isfinite(got)) return std::fabs(got - right);
    const double largest = precision == Dtype::fp16 ? 65504 : FLT_MAX;
    return got * right > 0 && std::fabs(right) + limit > largest ? 0 : INFINITY;
  }

  // A row that is a weighted sum of the vectors in `terms`.
  void add_sum(Position at, const Vector& right, Limit limit, const Matrix& terms) {
    if (!candidate.view.data) return;
    add(at, right, {limit.total()}, terms);
    const double size = norm(right), weight = size / square(limit.total());
    const double error = inner(read(at), right) / size - size;
    if (!std::isfinite(weight * error) || 2 * limit.total() > size) return;  // it shows no factor
    const Limit weighted = {weight * limit.aligned, weight * limit.scattered};
#pragma omp critical
    stretches.push_back({at, weight * size, weight * error, weighted});
  }

  // `limits` has one for the norm of the row's error, or else one for each element.
  void add(Position at, const Vector& right, const Vector& limits, const Matrix& terms = {}) {
    if (!candidate.view.data) return;
    const Floats got = read(at);
    RowVerdict row;
    double squares = 0;
    for (int c = 0; c < columns; c++) {
      const double given = limits[limits.size() == 1 ? 0 : c];
      const double limit = std::isfinite(given) ? given : 0;
      const RowVerdict one = {distance(got[c], right[c], given), limit, got[c], right[c], c, at};
      if (c == 0 || one.ratio() > row.ratio()) row = one;
      squares += square(one.error);
    }
    if (limits.size() == 1) row.error = std::sqrt(squares);
    if (row.ratio() > 1) explain(row, got, right, terms);
    const bool zeros_would_pass = columns > 1 && norm(right) > 0 && norm(limits) >= norm(right);
#pragma omp critical
    {
      const bool is_worse = std::pair(row.ratio(), worst.at) > std::pair(worst.ratio(), at);
      if (compared++ == 0 || is_worse) worst = row;
      if (row.ratio() > 1) wrong.push_back(row);
      vague += zeros_would_pass;
    }
  }

  // Looks at the direction of a wrong row's error. A mask that is off by one drops the term on the
  // diagonal, or adds the one past it.
  void explain(RowVerdict& row, const Floats& got, const Vector& right, const Matrix& terms) const {
    Vector error = right;
    add_multiple(error, -1, got);
    if (are_parallel(error, right)) row.factor = inner(got, right) / inner(right, right);
    const auto is_from = [&](int n) {
      if (terms.empty()) return columns > 1 && row.column == n;  // softmax's columns are keys
      return are_parallel(terms[std::clamp(n, 0, other_length - 1)], error);
    };
    const int on = row.at.index + other_length - rows;
    row.from_diagonal = is_from(on) != is_from(noun == "key" ? on - 1 : on + 1);
  }

  // Where the wrong rows lie, and what they have in common.
  std::string pattern() const {
    const auto share = [&](auto test) {
      return double(std::ranges::count_if(wrong, test)) / double(wrong.size());
    };
    const auto [low, high] = std::ranges::minmax(wrong, {}, [](auto& row) { return row.at.index; });
    const int first = low.at.index, last = high.at.index;
    std::string text =
        first == last ? concat(noun, " ", first) : concat(noun, "s ", first, " to ", last);
    int tile = 16;
    while (first / tile != last / tile) tile *= 2;
    if (first < last && tile <= 256 && tile < rows) {
      text += concat(last / tile == (rows - 1) / tile ? ", the last" : ", one", " tile of ", tile);
    }
    if (heads > 1 && share([&](auto& row) { return row.at.head == worst.at.head; }) == 1) {
      text += concat(", only in head ", worst.at.head);
    }
    const auto has_same_factor = [&](const RowVerdict& row) {
      return std::fabs(row.factor - worst.factor) <= 0.1 * std::fabs(1 - worst.factor);
    };
    if (share([](auto& row) { return std::isfinite(row.got); }) == 0) return text + ", not finite";
    if (share([](auto& row) { return row.factor == 0; }) == 1) return text + ", all zero";
    if (share(has_same_factor) == 1) return concat(text, ", all by a factor of ", worst.factor);
    if (share([](auto& row) { return row.from_diagonal; }) <= 0.5) return text;
    return text + ", as if the mask were off by one at the diagonal";
  }

  // The root mean square of the cosine between two rows: 1 if all are parallel, and so round alike.
  double likeness(std::span<const Stretch> some) const {
    std::vector<Vector> outer(columns, Vector(columns));
    double total = 0, squares = 0;
    for (const Stretch& stretch : some) {
      const Floats row = read(stretch.at);
      const double weight = stretch.limit.scattered / std::max(inner(row, row), DBL_MIN);
      for (int c = 0; c < columns; c++) add_multiple(outer[c], weight * row[c], row);
      total += stretch.limit.scattered;
    }
    for (const Vector& sums : outer) squares += inner(sums, sums);
    return total > 0 ? std::sqrt(squares) / total : 0;
  }

  // Rows that are each within their limits still fail if together they are too large or too small,
  // since their scattered errors must cancel as far as the rows differ.
  void judge_together(std::span<const Stretch> some, const std::string& where,
                      Comparison& result) const {
    Stretch sum;
    for (const Stretch& stretch : some) {
      sum.size += stretch.size;
      sum.error += stretch.error;
      sum.limit.aligned += stretch.limit.aligned;
      sum.limit.scattered += stretch.limit.scattered;
    }
    if (!result.passed() || std::fabs(sum.error) <= sum.limit.aligned) return;
    const double limit = std::hypot(sum.limit.aligned, likeness(some) * sum.limit.scattered);
    if (std::fabs(sum.error) <= limit) return;
    const auto [batch, head, row] = some[0].at;
    result = {name, std::fabs(sum.error) / sum.size, limit / sum.size, batch, head, row, where};
    result.failure = concat(name, " is ", formatted("%.3g", 100 * result.error), "% too ",
                            sum.error > 0 ? "large" : "small", " over ", where, ", where rounding ",
                            "explains ", formatted("%.3g", 100 * result.limit), "%");
  }

  void judge_heads(Comparison& result) {
    std::ranges::sort(stretches, {}, &Stretch::at);
    judge_together(stretches, concat("all ", noun, "s"), result);
    for (auto first = stretches.begin(); first != stretches.end();) {
      const Position end = {first->at.batch, first->at.head, rows};
      const auto last = std::ranges::lower_bound(stretches, end, {}, &Stretch::at);
      const std::string where = concat("batch ", end.batch, ", head ", end.head);
      judge_together({std::exchange(first, last), last}, where, result);
    }
  }

  void conclude(Check& check) {
    if (!candidate.view.data) return;
    const auto [batch, head, row] = worst.at;
    Comparison result = {name, worst.error, worst.limit, batch, head, row};
    result.where = concat("batch ", batch, ", head ", head, ", ", noun, " ", row);
    const std::string of_all = concat(" of the ", compared, " ", noun, "s compared");
    if (!wrong.empty()) {
      result.failure =
          concat(name, " is wrong in ", wrong.size(), of_all, ": ", pattern(), ". The worst, at ",
                 result.where, ", is off by ", worst.error, " with a limit of ", worst.limit,
                 ": column ", worst.column, " is ", formatted("%.7g", worst.got), " but should be ",
                 formatted("%.7g", worst.right));
    }
    judge_heads(result);
    check.outputs.push_back(result);
    const bool is_vague = 10 * vague > compared;
    if (is_vague) check.note("Rounding can exceed ", name, " itself in ", vague, of_all, ".");
  }
};

}  // namespace flash::reference

// The checks that a problem must pass, whichever back end is to run it.
#pragma once
#include <sstream>

#include "support/common/numbers.h"

namespace flash {

// Call `problem`, and then read `status`, which keeps the first failure.
struct Validator {
  static constexpr double max_elements = 0x1p48;  // above any memory, and no byte count overflows

  Dtype dtype;
  bool planning;  // which allows the tensors to be missing
  Status status = {};

  void require(bool condition, const auto&... words) {
    if (condition || !status) return;
    status = {Status::bad_input, (std::ostringstream() << ... << words).str()};
  }

  void size(const char* name, int value, int limit = max_length) {
    require(value >= 1 && value <= limit, name, " is ", value, ": it must be from 1 to ", limit);
  }

  void aligned(const char* name, const void* data, int bytes) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(data) % bytes == 0;
    require(is_aligned, name, " must start at a multiple of its element size, ", bytes);
  }

  void tensor(const char* name, const void* data, Dtype type) {
    require(data || planning, name, " is null");
    aligned(name, data, size_of(type));
  }

  void output(const char* name, const Output& view, int batch, int heads, int rows, int columns) {
    tensor(name, view.data, dtype);
    const double elements = double(batch) * heads * rows * columns;
    require(elements <= max_elements, name, " has over 2^48 elements: split the batch");
    const bool broadcast = (batch > 1 && !view.batch) || (heads > 1 && !view.head) ||
                           (rows > 1 && !view.row) || (columns > 1 && !view.column);
    require(!view.data || !broadcast, name, " is an output: no stride may be 0");
  }

  void basics(const auto& p) {
    size("batch", p.batch);
    size("heads", p.heads);
    size("seq", p.seq);
    size("seq_k", p.seq_k);
    require(double(p.batch) * p.heads <= max_length, "batch * heads > 2^30: split the batch");
    require(std::isfinite(p.scale), "scale must be set to a finite number");
    require(dtype >= Dtype::bf16 && dtype <= Dtype::fp32, "dtype must be bf16, fp16 or fp32");
  }

  void masks(const Attention& p) {
    aligned("ranges", p.ranges.data, sizeof(int32_t));
    aligned("bias", p.bias.data, sizeof(float));
    aligned("bias16", p.bias16.data, sizeof(bf16));
    require(!p.bias16.data || !p.bias.data, "give either bias or bias16, not both");
    require(!p.bias16.data || dtype != Dtype::fp32, "bias16 needs a 16-bit dtype: use bias");
    const int n = p.range_columns;
    require(!p.ranges.data || n == 2 || n == (p.causal ? 1 : 4), "ranges have ", n,
            " columns: give 1 or 2 if causal, and 2 or 4 if not");
    if (!p.cu_seqlens_q && !p.cu_seqlens_k) return;
    require(p.cu_seqlens_q && p.cu_seqlens_k, "give both cu_seqlens_q and cu_seqlens_k");
    aligned("cu_seqlens_q", p.cu_seqlens_q, sizeof(int32_t));
    aligned("cu_seqlens_k", p.cu_seqlens_k, sizeof(int32_t));
    size("the number of packed sequences", p.sequences);
    require(p.batch == 1, "packed sequences need batch = 1");
    require(!p.ranges.data && !p.bias.data && !p.bias16.data && !p.hidden.data,
            "cu_seqlens cannot be combined with ranges, a bias or a bool mask");
  }

  void problem(const Attention& p) {
    basics(p);
    size("kv_heads", p.kv_heads);
    require(p.dim_v == 0 || p.dim_v == p.dim, "headdim != headdim_v (", p.dim, " and ", p.dim_v,
            "): Q, K and V must have the same head size");
    size("dim", p.dim, max_dim);
    require(p.kv_heads > 0 && p.heads % p.kv_heads == 0, "heads (", p.heads,
            ") must be a multiple of kv_heads (", p.kv_heads, ")");
    tensor("q", p.q.data, dtype);
    tensor("k", p.k.data, dtype);
    tensor("v", p.v.data, dtype);
    output("o", p.o, p.batch, p.heads, p.seq, p.dim);
    tensor("lse", p.lse, Dtype::fp32);
    masks(p);
  }

  void problem(const Attention& p, const Gradients& g) {
    problem(p);
    tensor("d_o", g.d_o.data, dtype);
    aligned("d_lse", g.d_lse, sizeof(float));
    output("dq", g.dq, p.batch, p.heads, p.seq, p.dim);
    output("dk", g.dk, p.batch, p.kv_heads, p.seq_k, p.dim);
    output("dv", g.dv, p.batch, p.kv_heads, p.seq_k, p.dim);
  }

  void problem(const Softmax& p) {
    basics(p);
    tensor("x", p.x.data, dtype);
    output("y", p.y, p.batch, p.heads, p.seq, p.seq_k);
  }

  void problem(const Softmax& p, const SoftmaxGradients& g) {
    basics(p);
    tensor("y", p.y.data, dtype);
    tensor("dy", g.dy.data, dtype);
    output("dx", g.dx, p.batch, p.heads, p.seq, p.seq_k);
  }
};

}  // namespace flash

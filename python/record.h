// The one record in which Python describes a call, to the library or to the check. It has two parts
// of 8-byte fields, which flash_ref/_library.py packs: a layout, which serves every call of the
// same shape, and the addresses of this one call.
#pragma once
#include <algorithm>
#include <array>
#include <climits>

#include "flash.h"

namespace flash::python {

// For softmax, x is Q, y is O, dy is dO and dx is dQ.
enum Slot : uint8_t { q, k, v, o, lse, d_o, dq, dk, dv, ranges, bias, hidden, cu_q, cu_k, d_lse };
inline constexpr int slots = d_lse + 1;

struct Layout {
  double scale;
  int64_t causal, invert_hidden, deterministic, backend, on_gpu;
  struct {
    int64_t dtype;
    std::array<int64_t, 4> sizes, strides;
  } tensors[slots];
};

struct Addresses {
  union {
    void* stream;     // on a GPU
    int64_t threads;  // on the CPU
  };
  void* workspace;
  size_t workspace_bytes;
  void* tensors[slots];  // null where there is none
};

struct Record {
  const Layout& layout;
  const Addresses& addresses;

  Dtype dtype(Slot slot) const { return Dtype(layout.tensors[slot].dtype); }

  // A size too large for an int stays too large, so that the library refuses it.
  int size(Slot slot, int axis) const {
    return int(std::min<int64_t>(layout.tensors[slot].sizes[axis], INT_MAX));
  }

  template <class T>
  View<T> view(Slot slot) const {
    const auto& [batch, head, row, column] = layout.tensors[slot].strides;
    return {static_cast<T*>(addresses.tensors[slot]), batch, head, row, column};
  }

  // The fields that attention and softmax share. `like` is a slot that the call fills.
  template <class Problem>
  Problem problem(Slot like, int seq_k) const {
    return {.batch = size(like, 0),
            .heads = size(like, 1),
            .seq = size(like, 2),
            .seq_k = seq_k,
            .dtype = dtype(like),
            .scale = float(layout.scale),
            .causal = layout.causal != 0,
            .hidden = view<const uint8_t>(hidden)};
  }

  Softmax softmax() const {
    const Slot like = addresses.tensors[q] ? q : o;
    auto p = problem<Softmax>(like, size(like, 3));
    p.x = view<const void>(q);
    p.y = view<void>(o);
    return p;
  }

  Attention attention() const {
    auto p = problem<Attention>(q, size(k, 2));
    p.kv_heads = size(k, 1);
    p.dim = size(q, 3);
    p.q = view<const void>(q);
    p.k = view<const void>(k);
    p.v = view<const void>(v);
    p.o = view<void>(o);
    p.lse = view<float>(lse).data;
    p.ranges = view<const int32_t>(ranges);
    p.range_columns = size(ranges, 3);
    if (dtype(bias) == Dtype::fp32) {
      p.bias = view<const float>(bias);
    } else {
      p.bias16 = view<const void>(bias);
    }
    p.invert_hidden = layout.invert_hidden != 0;
    p.cu_seqlens_q = view<const int32_t>(cu_q).data;
    p.cu_seqlens_k = view<const int32_t>(cu_k).data;
    p.sequences = std::max(size(cu_q, 0) - 1, 0);
    return p;
  }

  Gradients gradients() const {
    return {.d_o = view<const void>(d_o),
            .dq = view<void>(dq),
            .dk = view<void>(dk),
            .dv = view<void>(dv),
            .deterministic = layout.deterministic != 0,
            .d_lse = view<const float>(d_lse).data};
  }
};

}  // namespace flash::python

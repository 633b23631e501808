// What both passes do on the host: refuse what TMA cannot take, and describe tensors to it.
#pragma once
#include "support/hopper/staging.cuh"

namespace flash::TARGET::hopper {

struct Extent {
  int batch, heads, rows, columns;
};
inline Extent like_q(const Attention& p) { return {p.batch, p.heads, p.seq, p.dim}; }
inline Extent like_k(const Attention& p) { return {p.batch, p.kv_heads, p.seq_k, p.dim}; }

// The stride of an axis of length 1 means nothing, so it is replaced with one that TMA accepts.
inline int64_t stride_bytes(int64_t stride, int length) { return length == 1 ? 16 : 2 * stride; }

template <class Stored>
void require_aligned(const View<Stored>& view, Extent extent, Call& call) {
  bool fits = view.column == 1 && reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
  for (const int64_t bytes :
       {stride_bytes(view.row, extent.rows), stride_bytes(view.head, extent.heads),
        stride_bytes(view.batch, extent.batch)}) {
    fits = fits && bytes > 0 && bytes % 16 == 0 && bytes < int64_t{1} << 40;
  }
  if (fits) return;
  call.fail(
      Status::bad_input,
      "hopper needs contiguous rows at positive multiples of 16 bytes; cuda takes any strides");
}

inline void require_supported(const Attention& p, Call& call) {
  if (device_attribute(cudaDevAttrComputeCapabilityMajor, call) != 9) {
    call.fail(Status::no_device,
              "hopper needs an H100 or another sm_90 GPU; cuda runs on this one");
  }
  if (p.dtype == Dtype::fp32) call.fail(Status::bad_input, "hopper has no fp32; cuda has");
  if (p.dim % 8 != 0) {
    call.fail(Status::bad_input,
              "hopper needs a head size that is a multiple of 8; cuda takes any");
  }
  require_aligned(p.q, like_q(p), call);
  require_aligned(p.k, like_k(p), call);
  require_aligned(p.v, like_k(p), call);
  require_aligned(p.o, like_q(p), call);
}

// The emulator's build is for the tests, and has only the usual kernels.
template <class T, int D>
inline constexpr bool is_built = on_gpu || (std::is_same_v<T, bf16> && (D == 64 || D == 128));

// Calls `body.operator()<T, D>()` with the first of these head sizes D that holds p.dim.
template <int... sizes, class Body>
void with_type_and_size(const Attention& p, Body body) {
  const auto runs = [&]<class T, int D>() {
    if constexpr (is_built<T, D>) {
      if (p.dim <= D) body.template operator()<T, D>();
    }
    return is_built<T, D> && p.dim <= D;
  };
  if (p.dtype == Dtype::bf16) return void((runs.template operator()<bf16, sizes>() || ...));
  void((runs.template operator()<fp16, sizes>() || ...));
}

// The driver is asked for this function at run time, so that flash starts without a driver.
inline auto find_tensor_map_encoder() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// A tensor as TMA sees it, to be copied one panel of `tile_rows` rows at a time. With a
// `fold`, a panel has that many rows of each of several heads.
inline CUtensorMap tensor_map(const Input& view, Extent extent, int tile_rows, Call& call,
                              int fold = 0) {
  CUtensorMap map = {};
  if (!call.running()) return map;
  const uint64_t sizes[] = {uint64_t(extent.columns), uint64_t(extent.rows), uint64_t(extent.heads),
                            uint64_t(extent.batch)};
  const uint64_t strides[] = {uint64_t(stride_bytes(view.row, extent.rows)),
                              uint64_t(stride_bytes(view.head, extent.heads)),
                              uint64_t(stride_bytes(view.batch, extent.batch))};
  const uint32_t rows = fold ? fold : tile_rows;
  const uint32_t box[] = {panel_width, rows, tile_rows / rows, 1}, every_element[] = {1, 1, 1, 1};
  static const auto encoder = find_tensor_map_encoder();
  const auto encode = [&] {
    return encoder && encoder(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(view.data),
                              sizes, strides, box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
                              CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  };
  if (encode()) return map;
  // A new thread has no context until the runtime binds one. A caller's own is never replaced.
  int device = 0;
  check(cudaGetDevice(&device), call);
  check(cudaSetDevice(device), call);
  if (!encode()) call.fail(Status::device_error, "TMA cannot describe a tensor: use cuda");
  return map;
}

inline int sm_count(Call& call) { return device_attribute(cudaDevAttrMultiProcessorCount, call); }

// The forward has no dO.
inline Inputs inputs(const Problem& p, const Input& d_o, int tile_rows, Call& call) {
  return {{.q = tensor_map(p.q, like_q(p), tile_rows, call, p.fold),
           .d_o = d_o.data ? tensor_map(d_o, like_q(p), tile_rows, call) : CUtensorMap{},
           .k = tensor_map(p.k, like_k(p), p.Bc, call),
           .v = tensor_map(p.v, like_k(p), p.Bc, call)},
          p.cu_seqlens_q ? call.take<InputMaps>(sm_count(call)) : nullptr};
}

inline Destination destination(const Output& view, Extent extent, Call& call) {
  return {tensor_map(view_as<const void>(view), extent, 16, call), view, extent.rows,
          extent.columns};
}

// Zeroes some of the workspace, if it was taken.
template <class T>
void zero(T* data, size_t count, Call& call) {
  const auto stream = static_cast<cudaStream_t>(call.launch.stream);
  if (data && call.running()) check(cudaMemsetAsync(data, 0, count * sizeof(T), stream), call);
}

}  // namespace flash::TARGET::hopper

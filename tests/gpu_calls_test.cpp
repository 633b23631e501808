// Hard cases that only a GPU has: streams, graphs, and tensors of more than 2³¹ elements.
#ifdef FLASH_CUDA
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <deque>
#include <thread>

#include "tests/cases.h"

namespace flash::test {
namespace {

#define REQUIRE_CUDA(call) REQUIRE((call) == cudaSuccess)

// Ranges and grouped heads, so that every helper kernel has to run on the right stream too.
constexpr Case busy = {
    .batch = 2, .heads = 8, .kv_heads = 2, .seq = 1000, .pattern = "causal-document"};

// A workload on a stream that does not wait for the default one.
struct OnSideStream : Trial {
  OnSideStream(const Case& c, Backend backend)
      : Trial(c, backend), staged(*this, plan(*this, backend)) {
    REQUIRE_CUDA(cudaDeviceSynchronize());
    REQUIRE_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    staged.launch.stream = stream;
  }
  ~OnSideStream() { cudaStreamDestroy(stream); }

  void enqueue() const {
    Status status = forward(staged.p, staged.launch);
    if (status) status = backward(staged.p, staged.g, staged.launch);
    CHECK_MESSAGE(bool(status), status.message);
  }
  const Trial& fetched() {
    REQUIRE_CUDA(cudaDeviceSynchronize());
    memory.download();
    return *this;
  }

  cli::Staged<cli::AttentionWorkload> staged;
  cudaStream_t stream = nullptr;
};

// The driver's functions are looked up, since the tests do not link with it.
template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

#define DRIVER(function) driver_function<decltype(function)>(#function)

// One page of GPU memory with no memory on either side, so that even a stray read is a fault.
struct FencedPage {
  static constexpr size_t bytes = 2 << 20;

  FencedPage() {
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .location = {CU_MEM_LOCATION_TYPE_DEVICE}};
    REQUIRE_CUDA(cudaGetDevice(&kind.location.id));
    const CUmemAccessDesc access = {kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    REQUIRE(DRIVER(cuMemAddressReserve)(&reserved, 3 * bytes, 0, 0, 0) == CUDA_SUCCESS);
    REQUIRE(DRIVER(cuMemCreate)(&memory, bytes, &kind, 0) == CUDA_SUCCESS);
    REQUIRE(DRIVER(cuMemMap)(reserved + bytes, bytes, 0, memory, 0) == CUDA_SUCCESS);
    REQUIRE(DRIVER(cuMemSetAccess)(reserved + bytes, bytes, &access, 1) == CUDA_SUCCESS);
  }
  ~FencedPage() {
    DRIVER(cuMemUnmap)(reserved + bytes, bytes);
    DRIVER(cuMemRelease)(memory);
    DRIVER(cuMemAddressFree)(reserved, 3 * bytes);
  }

  // Copies a contiguous tensor to the very start of the page, or to its very end.
  const void* hold(const Tensor& tensor, bool at_end) const {
    const size_t size = tensor.shape[0] * tensor.view.batch * size_of(tensor.dtype);
    char* copy = std::bit_cast<char*>(reserved) + (at_end ? 2 * bytes - size : bytes);
    gpu_copy(copy, tensor.view.data, size);
    return copy;
  }

  CUdeviceptr reserved = 0;
  CUmemGenericAllocationHandle memory = 0;
};

// A trial's one batch becomes the last of many on the GPU. The others are NaN, so no host ever has
// to hold them.
void check_last_of_many_batches(Trial& t) {
  constexpr int batches = 4100;  // of 2¹⁹ elements each
  const auto bytes_of = [](const Tensor& x) { return size_t(x.view.batch) * size_of(x.dtype); };
  cli::AttentionWorkload many = {.p = t.p, .g = t.g};
  std::vector<cli::Buffer> buffers;
  for (cli::Slot& slot : many.slots()) {
    const size_t bytes = bytes_of(slot.tensor);
    buffers.push_back(cli::find_gpu().allocate(batches * bytes));
    gpu_copy(buffers.back().get() + (batches - 1) * bytes, slot.tensor.view.data, bytes);
    slot.tensor.view.data = buffers.back().get();
    slot.assign(slot.tensor);
  }
  many.p.batch = batches;

  const size_t bytes = plan(many, t.backend).workspace_bytes;
  const cli::Buffer workspace = cli::find_gpu().allocate(bytes);
  const Launch launch = {true, t.backend, nullptr, workspace.get(), bytes};
  Status status = forward(many.p, launch);
  if (status) status = backward(many.p, many.g, launch);
  REQUIRE_MESSAGE(bool(status), status.message);
  for (size_t n = 0; const cli::Slot& slot : t.slots()) {
    const char* last = buffers[n++].get() + (batches - 1) * bytes_of(slot.tensor);
    if (slot.is_output()) gpu_copy(slot.tensor.view.data, last, bytes_of(slot.tensor));
  }
  expect_right(t);
}

void check_64_bit_offsets(Backend backend) {
  for_each_case({{.heads = 32, .kv_heads = 8, .seq = 128, .seq_k = 16, .dim = 128},
                 {.heads = 32, .seq = 16, .seq_k = 128, .dim = 128}},
                backend, check_last_of_many_batches);
}

bool has_room(Backend backend) {
  constexpr size_t needed = size_t{40} << 30;
  return is_present(backend) && cli::find_gpu().bytes_free() > needed;
}

}  // namespace

TEST_ON_GPUS("two side streams at once") {
  Case other = busy;
  other.dim = 128;
  other.pattern = "causal";
  OnSideStream first(busy, backend), second(other, backend);
  for (int round = 0; round < 10; round++) {
    first.enqueue();
    second.enqueue();
  }
  for (OnSideStream* w : {&first, &second}) expect_right(w->fetched());
}

TEST_ON_GPUS("deterministic gradients keep their bits under every mask, beside another stream") {
  const Case base = {.heads = 4, .kv_heads = 2, .seq = 1700, .deterministic = true};
  std::vector<Case> cases(7, base);
  cases[1].causal = true;
  cases[2].pattern = "global-sliding-window";
  cases[3].sequences = 2;
  cases[4].hidden = banded;
  cases[5].bias = by_head_and_key;
  cases[6].bias = by_row_and_key;
  for (size_t n = 0; n < cases.size(); n++) cases[n].dim = 64 << n % 3;
  const OnSideStream rival({.heads = 16, .seq = 2000, .causal = true}, backend);
  for_each_case(cases, backend, [&](const Trial& t) {
    OnSideStream first(t.shape, backend), again(t.shape, backend);
    first.enqueue();
    expect_right(first.fetched());
    for (int run = 1; run < 20; run++) {
      if (run % 2 == 0) rival.enqueue();
      again.enqueue();
      expect_same(first, again.fetched());
    }
  });
}

// TMA touches the start of a tensor map even when it only fills a tile with zeros.
TEST_ON_GPUS("nothing is read before or after an input") {
  const std::vector<Case> cases = {
      {.seq = 33, .seq_k = 289, .dim = 16, .causal = true, .sequences = 7},
      {.heads = 2, .seq = 70, .dim = 128, .sequences = 3},
      {.seq = 2500, .dim = 80, .sequences = 2},
      {.seq = 1300, .dim = 128, .causal = true, .sequences = 3},
      {.batch = 2, .heads = 2, .seq = 200, .dim = 24, .causal = true},
      {.heads = 4, .kv_heads = 1, .seq = 1, .seq_k = 1001, .dim = 200}};
  for_each_case(cases, backend, [&](const Trial& t) {
    for (const bool at_end : {false, true}) {
      OnSideStream w(t.shape, backend);
      const FencedPage q, k, v, d_o;
      w.staged.p.q.data = q.hold(t.q, at_end);
      w.staged.p.k.data = k.hold(t.k, at_end);
      w.staged.p.v.data = v.hold(t.v, at_end);
      w.staged.g.d_o.data = d_o.hold(t.d_o, at_end);
      REQUIRE_CUDA(cudaDeviceSynchronize());
      w.enqueue();
      expect_right(w.fetched());
    }
  });
}

TEST_ON_GPUS("a caller's own context stays current") {
  void *own = nullptr, *current = nullptr;
  REQUIRE(driver_function<int(void**, unsigned, int)>("cuCtxCreate_v2")(&own, 0, 0) == 0);
  {
    Trial trial({.seq = 200}, backend);
    trial.run();
    expect_right(trial);
  }
  driver_function<int(void**)>("cuCtxGetCurrent")(&current);
  CHECK(current == own);
  driver_function<int(void*)>("cuCtxDestroy_v2")(own);
}

TEST_ON_GPUS("a new thread needs no context of its own") {
  OnSideStream w(busy, backend);
  std::thread([&] { w.enqueue(); }).join();
  expect_right(w.fetched());
}

// Both lengths use one kernel, with different amounts of shared memory.
TEST_ON_GPUS("threads that launch one kernel at once") {
  std::deque<OnSideStream> workloads;
  for (int n = 0; n < 8; n++)
    workloads.emplace_back(Case{.seq = n % 2 ? 80 : 128, .dim = 128}, backend);
  std::vector<std::thread> threads;
  for (const OnSideStream& w : workloads) {
    threads.emplace_back([&w] {
      for (int run = 0; run < 3000; run++) w.enqueue();
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (OnSideStream& w : workloads) expect_right(w.fetched());
}

// Capture fails if a call allocates, synchronises, or strays onto the default stream.
TEST_ON_GPUS("a call can be captured in a graph, and replayed on new inputs") {
  OnSideStream w(busy, backend);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  REQUIRE_CUDA(cudaStreamBeginCapture(w.stream, cudaStreamCaptureModeGlobal));
  w.enqueue();
  REQUIRE_CUDA(cudaStreamEndCapture(w.stream, &graph));
  REQUIRE_CUDA(cudaGraphInstantiateWithFlags(&replay, graph, 0));
  CHECK(std::isnan(w.fetched().p.lse[0]));  // nothing has run yet

  for (const uint64_t seed : {1, 2}) {
    w.q.fill_normal(seed);
    w.memory.upload();
    REQUIRE_CUDA(cudaDeviceSynchronize());
    REQUIRE_CUDA(cudaGraphLaunch(replay, w.stream));
    expect_right(w.fetched());
  }
  cudaGraphExecDestroy(replay);
  cudaGraphDestroy(graph);
}

TEST_CASE("cuda: offsets past 32 bits" * doctest::skip(!has_room(Backend::cuda))) {
  check_64_bit_offsets(Backend::cuda);
}
TEST_CASE("hopper: offsets past 32 bits" * doctest::skip(!has_room(Backend::hopper))) {
  check_64_bit_offsets(Backend::hopper);
}

}  // namespace flash::test
#endif

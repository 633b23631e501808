// Hard cases that only a GPU has: streams, graphs, and tensors of more than 2³¹ elements.
#ifdef FLASH_CUDA
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <deque>
#include <thread>

#include "support/common/numbers.h"
#include "tests/cases.h"

namespace flash::test {
namespace {

#define REQUIRE_CUDA(call) REQUIRE((call) == cudaSuccess)

// Ranges and grouped heads, so that every helper kernel has to run on the right stream too.
constexpr Case busy = {
    .batch = 2, .heads = 8, .kv_heads = 2, .seq = 1000, .pattern = Pattern::causal_document};

// A workload on a stream that does not wait for the default one.
struct OnSideStream {
  OnSideStream(const Case& c, Backend backend) : trial(c), staged(trial, plan(trial, backend)) {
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
  void fetch() {
    REQUIRE_CUDA(cudaDeviceSynchronize());
    trial.memory.download();
  }

  Trial trial;
  cli::Staged<AttentionWorkload> staged;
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
    cli::gpu_copy(copy, static_cast<const char*>(tensor.view.data), size);
    return copy;
  }

  CUdeviceptr reserved = 0;
  CUmemGenericAllocationHandle memory = 0;
};

// One batch of a tensor on the host, and room on the GPU for many, of which it is the last.
struct LastBatch {
  LastBatch(const Tensor& tensor, int batches)
      : host(tensor.view.data),
        bytes(tensor.view.batch * size_of(tensor.dtype)),
        all(cli::gpu_allocate(bytes * batches)),
        last(all.get() + bytes * (batches - 1)) {
    cli::gpu_copy(last, host, bytes);
  }
  void fetch() const { cli::gpu_copy(host, last, bytes); }

  void* host;
  size_t bytes;
  cli::Buffer all;
  char* last;
};

// Every other batch is NaN, so no host ever has to hold them.
void check_last_of_many_batches(const Case& one, int batches, Backend backend) {
  Trial trial(one);
  const Tensors t = trial.tensors();
  const LastBatch q(t.q, batches), k(t.k, batches), v(t.v, batches), d_o(t.d_o, batches);
  const LastBatch o(t.o, batches), lse(t.lse, batches);
  const LastBatch dq(t.dq, batches), dk(t.dk, batches), dv(t.dv, batches);
  Attention p = trial.p;
  Gradients g = trial.g;
  p.batch = batches;
  p.q.data = q.all.get();
  p.k.data = k.all.get();
  p.v.data = v.all.get();
  p.o.data = o.all.get();
  p.lse = reinterpret_cast<float*>(lse.all.get());
  g.d_o.data = d_o.all.get();
  g.dq.data = dq.all.get();
  g.dk.data = dk.all.get();
  g.dv.data = dv.all.get();

  Launch launch = {.on_gpu = true, .backend = backend};
  launch.workspace_bytes = std::max(plan_forward(p, launch).workspace_bytes,
                                    plan_backward(p, g, launch).workspace_bytes);
  const cli::Buffer workspace = cli::gpu_allocate(launch.workspace_bytes);
  launch.workspace = workspace.get();
  Status status = forward(p, launch);
  if (status) status = backward(p, g, launch);
  REQUIRE_MESSAGE(bool(status), status.message);
  for (const LastBatch* output : {&o, &lse, &dq, &dk, &dv}) output->fetch();
  expect_right(trial);
}

void check_64_bit_offsets(Backend backend) {
  constexpr int batches = 4100;  // of 2¹⁹ elements each
  for_each_case({{.heads = 32, .kv_heads = 8, .seq = 128, .seq_k = 16, .dim = 128},
                 {.heads = 32, .seq = 16, .seq_k = 128, .dim = 128}},
                [&](const Case& c) { check_last_of_many_batches(c, batches, backend); });
}

bool has_room(Backend backend) {
  constexpr size_t needed = size_t{40} << 30;
  return is_present(backend) && cli::gpu_bytes_free() > needed;
}

}  // namespace

TEST_ON_GPUS("two side streams at once") {
  Case other = busy;
  other.dim = 128;
  other.pattern = Pattern::causal;
  OnSideStream first(busy, backend), second(other, backend);
  for (int round = 0; round < 10; round++) {
    first.enqueue();
    second.enqueue();
  }
  for (OnSideStream* w : {&first, &second}) {
    w->fetch();
    expect_right(w->trial);
  }
}

TEST_ON_GPUS("deterministic gradients keep their bits under every mask, beside another stream") {
  const Case base = {.heads = 4, .kv_heads = 2, .seq = 1700, .deterministic = true};
  std::vector<Case> cases(7, base);
  cases[1].causal = true;
  cases[2].pattern = Pattern::global_sliding_window;
  cases[3].sequences = 2;
  cases[4].hidden = Varies::banded;
  cases[5].bias = Varies::by_head_and_key;
  cases[6].bias = Varies::by_row_and_key;
  for (size_t n = 0; n < cases.size(); n++) cases[n].dim = 64 << n % 3;
  const OnSideStream rival({.heads = 16, .seq = 2000, .causal = true}, backend);
  for_each_case(cases, [&](const Case& c) {
    OnSideStream first(c, backend), again(c, backend);
    first.enqueue();
    first.fetch();
    expect_right(first.trial);
    for (int run = 1; run < 20; run++) {
      if (run % 2 == 0) rival.enqueue();
      again.enqueue();
      again.fetch();
      expect_same(first.trial, again.trial);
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
  for_each_case(cases, [&](const Case& c) {
    for (const bool at_end : {false, true}) {
      OnSideStream w(c, backend);
      const Tensors t = w.trial.tensors();
      const FencedPage q, k, v, d_o;
      w.staged.p.q.data = q.hold(t.q, at_end);
      w.staged.p.k.data = k.hold(t.k, at_end);
      w.staged.p.v.data = v.hold(t.v, at_end);
      w.staged.g.d_o.data = d_o.hold(t.d_o, at_end);
      REQUIRE_CUDA(cudaDeviceSynchronize());
      w.enqueue();
      w.fetch();
      expect_right(w.trial);
    }
  });
}

TEST_ON_GPUS("a caller's own context stays current") {
  void *own = nullptr, *current = nullptr;
  REQUIRE(driver_function<int(void**, unsigned, int)>("cuCtxCreate_v2")(&own, 0, 0) == 0);
  {
    Trial trial({.seq = 200});
    trial.run(backend);
    expect_right(trial);
  }
  driver_function<int(void**)>("cuCtxGetCurrent")(&current);
  CHECK(current == own);
  driver_function<int(void*)>("cuCtxDestroy_v2")(own);
}

TEST_ON_GPUS("a new thread needs no context of its own") {
  OnSideStream w(busy, backend);
  std::thread([&] { w.enqueue(); }).join();
  w.fetch();
  expect_right(w.trial);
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
  for (OnSideStream& w : workloads) {
    w.fetch();
    expect_right(w.trial);
  }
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
  w.fetch();
  CHECK(std::isnan(w.trial.p.lse[0]));  // nothing has run yet

  for (const uint64_t seed : {1, 2}) {
    w.trial.tensors().q.fill_normal(seed);
    w.trial.memory.upload();
    REQUIRE_CUDA(cudaDeviceSynchronize());
    REQUIRE_CUDA(cudaGraphLaunch(replay, w.stream));
    w.fetch();
    expect_right(w.trial);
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

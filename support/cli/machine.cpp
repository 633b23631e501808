// Everything that the command line asks of the operating system and of the CUDA runtime.
#include "support/cli/machine.h"

#include <sys/resource.h>

#include <cstring>
#include <fstream>

#include "support/cli/progress.h"
#include "support/common/timer.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace flash::cli {
namespace {

// ---- The host. Where /proc is missing, its limits do not apply. ----

int host_threads() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

// What follows `key` on the first line of the file that has it.
std::string field(const std::string& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t at = line.find(key);
    if (at != std::string::npos) return line.substr(at + key.size());
  }
  return "";
}

double number(const std::string& path, const std::string& key, double otherwise) {
  double value = 0;
  return std::istringstream(field(path, key)) >> value ? value : otherwise;
}

constexpr double kilobyte = 1024;

// Each thread's stack counts against these caps too.
double room_under_ulimit(decltype(RLIMIT_AS) resource, const char* used) {
  rlimit cap = {}, stack = {};
  if (getrlimit(resource, &cap) != 0 || cap.rlim_cur == RLIM_INFINITY) return INFINITY;
  getrlimit(RLIMIT_STACK, &stack);
  constexpr rlim_t usual_stack = 8 << 20;
  const auto stack_bytes = double(stack.rlim_cur == RLIM_INFINITY ? usual_stack : stack.rlim_cur);
  return double(cap.rlim_cur) - number("/proc/self/status", used, 0) * kilobyte -
         host_threads() * stack_bytes;
}

// The cap of every parent group applies too. Cached files can be dropped, so they do not count.
double room_in_cgroup(const char* hierarchy, const char* root, const char* cap, const char* used) {
  double room = INFINITY;
  std::string group = field("/proc/self/cgroup", hierarchy) + "/";
  for (size_t end = 0; (end = group.rfind('/')) != std::string::npos;) {
    group.resize(end);
    const std::string folder = concat(root, group, "/");
    room = std::min(room,
                    number(folder + cap, "", INFINITY) - number(folder + "memory.stat", used, 0));
  }
  return room;
}

// The least of free memory, `ulimit`'s caps and a container's cap.
double host_bytes_free() {
  const double room = std::min(
      {number("/proc/meminfo", "MemAvailable:", INFINITY) * kilobyte,
       room_under_ulimit(RLIMIT_AS, "VmSize:"), room_under_ulimit(RLIMIT_DATA, "VmData:"),
       room_in_cgroup("0::", "/sys/fs/cgroup", "memory.max", "anon "),
       room_in_cgroup(":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ")});
  return std::max(room, 0.0);
}

// Calls body(start, count) for pieces of a buffer, on all cores.
void for_each_chunk(size_t bytes, auto body) {
  constexpr size_t chunk = 1 << 20;
#pragma omp parallel for if (bytes > chunk)
  for (size_t start = 0; start < bytes; start += chunk) body(start, std::min(chunk, bytes - start));
}

Buffer host_allocate(size_t bytes) {
  static constexpr std::align_val_t alignment{256};
  Buffer buffer(static_cast<char*>(operator new(bytes, alignment)),
                [](void* data) { operator delete(data, alignment); });
  for_each_chunk(bytes, [&](size_t at, size_t n) { std::memset(buffer.get() + at, 0xff, n); });
  return buffer;
}

void host_copy(char* to, const char* from, size_t bytes, void* /*stream*/) {
  for_each_chunk(bytes, [&](size_t at, size_t n) { std::memcpy(to + at, from + at, n); });
}

std::vector<double> times_on_host(const Work& work, std::optional<int> runs) {
  const auto run = [&] {
    start_run();
    work(nullptr);
  };
  return host_times(run, runs);
}

// ---- The GPU ----

#ifdef FLASH_CUDA
// Replaying captured work means that the host's time to launch it is never measured.
cudaGraphExec_t capture(const Work& work) {
  const auto stream = cudaStreamPerThread;  // the default stream cannot be captured
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  must(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capturing a graph");
  work(stream);
  must(cudaStreamEndCapture(stream, &graph), "capturing a graph");
  must(cudaGraphInstantiateWithFlags(&executable, graph, 0), "building a graph");
  cudaGraphDestroy(graph);
  return executable;
}

double gpu_bytes_free() {
  size_t free = 0, total = 0;
  must(cudaMemGetInfo(&free, &total), "starting");
  return std::max(double(free) - flush_bytes, 0.0);  // timing needs the rest
}

Buffer gpu_allocate(size_t bytes) {
  void* data = nullptr;
  must(cudaMalloc(&data, bytes), "allocating memory");
  Buffer buffer(static_cast<char*>(data), [](void* memory) { cudaFree(memory); });
  if (bytes > 0) must(cudaMemset(data, 0xff, bytes), "filling memory");
  return buffer;
}

void gpu_copy(char* to, const char* from, size_t bytes, void* stream) {
  const auto on = cudaStream_t(stream);
  if (on) return must(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, on), "copying");
  must(cudaDeviceSynchronize(), "running a kernel");
  must(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying");
}

std::vector<double> times_on_gpu(const Work& work, std::optional<int> runs) {
  const std::shared_ptr<CUgraphExec_st> graph(capture(work), cudaGraphExecDestroy);
  const auto replay = [&] {
    start_run();
    must(cudaGraphLaunch(graph.get(), nullptr), "timing");
  };
  return gpu_times(replay, runs);
}

Device look_for_gpu() {
  int driver = 0, device = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    return {false, "no NVIDIA driver is installed"};
  }
  cudaDeviceProp properties = {};
  cudaError_t error = cudaGetDevice(&device);
  if (error == cudaSuccess) error = cudaGetDeviceProperties(&properties, device);
  if (error != cudaSuccess) return {false, concat("no usable GPU: ", cudaGetErrorString(error))};
  return {true,
          properties.name,
          gpu_bytes_free,
          gpu_allocate,
          gpu_copy,
          times_on_gpu,
          10 * properties.major + properties.minor};
}
#else
Device look_for_gpu() { return {false, "this build has no GPU code, as it was made without nvcc"}; }
#endif

}  // namespace

const Device& host() {
  static const std::string model = field("/proc/cpuinfo", "model name\t: ");
  static const auto name = concat(model.empty() ? "CPU" : model, ", ", host_threads(), " threads");
  static const Device cpu = {true, name, host_bytes_free, host_allocate, host_copy, times_on_host};
  return cpu;
}

const Device& find_gpu() {
  static const Device gpu = look_for_gpu();
  return gpu;
}

}  // namespace flash::cli

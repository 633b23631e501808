// Everything that the command line asks of the operating system and of the CUDA runtime.
#include "support/cli/machine.h"

#include <sys/resource.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <thread>

#include "support/common/text.h"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef FLASH_CUDA
#include <cuda_runtime.h>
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

std::vector<double> host_times(const Work& work, std::optional<int> runs) {
  constexpr double enough_ms = 250;
  constexpr int fewest_runs = 3, most_runs = 1000;
  using Clock = std::chrono::steady_clock;
  std::vector<double> times;
  double total_ms = 0;
  while (std::ssize(times) < runs.value_or(total_ms < enough_ms ? most_runs : fewest_runs)) {
    const Clock::time_point start = Clock::now();
    work(nullptr);
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    total_ms += times.back();
  }
  return times;
}

// ---- The GPU ----

#ifdef FLASH_CUDA
void must(cudaError_t error, const char* doing) {
  if (error) give_up("the GPU failed while ", doing, ": ", cudaGetErrorString(error));
}

const auto timed_stream = cudaStreamPerThread;  // the default stream cannot be captured
constexpr size_t flush_bytes = 256 << 20;

// Replaying captured work means that the host's time to launch it is never measured.
cudaGraphExec_t capture(const Work& work) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  must(cudaStreamBeginCapture(timed_stream, cudaStreamCaptureModeGlobal), "capturing a graph");
  work(timed_stream);
  must(cudaStreamEndCapture(timed_stream, &graph), "capturing a graph");
  must(cudaGraphInstantiateWithFlags(&executable, graph, 0), "building a graph");
  cudaGraphDestroy(graph);
  return executable;
}

// Before each replay, zeroing a buffer several times the size of L2 evicts the inputs. It also
// takes the GPU longer than the host needs to enqueue a replay, so the GPU never waits for us.
std::vector<double> replay(cudaGraphExec_t graph, char* flush, int runs) {
  std::vector<cudaEvent_t> events(size_t{2} * runs);  // each run's start and stop
  for (cudaEvent_t& event : events) must(cudaEventCreate(&event), "making an event");
  for (size_t n = 0; n < events.size(); n += 2) {
    must(cudaMemsetAsync(flush, 0, flush_bytes, timed_stream), "flushing L2");
    must(cudaEventRecord(events[n], timed_stream), "timing");
    must(cudaGraphLaunch(graph, timed_stream), "timing");
    must(cudaEventRecord(events[n + 1], timed_stream), "timing");
  }
  must(cudaStreamSynchronize(timed_stream), "timing");
  std::vector<double> times;
  for (size_t n = 0; n < events.size(); n += 2) {
    float ms = 0;
    must(cudaEventElapsedTime(&ms, events[n], events[n + 1]), "timing");
    times.push_back(ms);
  }
  std::ranges::for_each(events, cudaEventDestroy);
  return times;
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

// A busy GPU reaches its power limit and slows down, so it idles first, and is timed briefly.
std::vector<double> gpu_times(const Work& work, std::optional<int> runs) {
  constexpr auto rest = std::chrono::milliseconds(100);
  constexpr double warm_up_ms = 5, measured_ms = 40;
  constexpr double flush_ms = 0.1;  // roughly; it keeps the shortest kernels to some hundred runs
  constexpr int trial_runs = 5;

  const Buffer flush = gpu_allocate(flush_bytes);
  const std::shared_ptr<CUgraphExec_st> graph(capture(work), cudaGraphExecDestroy);
  const auto time = [&](int n) { return replay(graph.get(), flush.get(), n); };
  std::this_thread::sleep_for(rest);
  const double each_ms = std::ranges::min(time(trial_runs)) + flush_ms;
  time(std::max(int(warm_up_ms / each_ms), 1));
  return time(runs.value_or(std::max(int(measured_ms / each_ms), 1)));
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
  return {true, properties.name, gpu_bytes_free, gpu_allocate, gpu_copy, gpu_times};
}
#else
Device look_for_gpu() { return {false, "this build has no GPU code, as it was made without nvcc"}; }
#endif

}  // namespace

const Device& host() {
  static const std::string model = field("/proc/cpuinfo", "model name\t: ");
  static const auto name = concat(model.empty() ? "CPU" : model, ", ", host_threads(), " threads");
  static const Device cpu = {true, name, host_bytes_free, host_allocate, host_copy, host_times};
  return cpu;
}

const Device& find_gpu() {
  static const Device gpu = look_for_gpu();
  return gpu;
}

}  // namespace flash::cli

// The executable as a user meets it: files in, files out, messages and exit statuses.
#include <doctest/doctest.h>
#include <sys/wait.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

#include "tests/npy_bytes.h"

namespace flash::cli {
namespace {

namespace fs = std::filesystem;
using Values = std::vector<double>;
using Files = std::map<std::string, std::string>;

bool has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

// One run of `flash`, in a new folder whose in/ holds `files`.
struct Run {
  std::string folder = fs::temp_directory_path() / "flash tést XXXXXX";
  int status = 0;
  std::string out, err;

  explicit Run(const std::string& flags, const Files& files = {}, const std::string& before = ":") {
    REQUIRE(mkdtemp(folder.data()));
    fs::create_directory(folder + "/in");
    for (const auto& [name, bytes] : files) std::ofstream(concat(folder, "/in/", name)) << bytes;
    const char* program = std::getenv("FLASH");
    const std::string command =
        concat("cd '", folder, "' && ", before, " && '",
               fs::absolute(program ? program : "flash").string(), "' >stdout 2>stderr ",
               files.empty() ? "" : concat("--iters 0 --in '", folder, "/in' --out out "), flags);
    // NOLINTNEXTLINE(bugprone-command-processor): the tests need a shell, for ulimit and >
    const int result = std::system(command.c_str());
    status = WIFEXITED(result) ? WEXITSTATUS(result) : -1;
    std::getline(std::ifstream(folder + "/stdout"), out, '\0');
    std::getline(std::ifstream(folder + "/stderr"), err, '\0');
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() { fs::remove_all(folder); }

  void check_output(const std::string& name, const Dims& dims, const Values& expected) const {
    INFO(name, " ", err);
    REQUIRE(status == 0);
    const NpyFile file(concat(folder, "/out/", name));
    CHECK(file.dims() == dims);
    const Values values = values_of(file);
    for (size_t n = 0; n < values.size(); n++) {
      const double wanted = expected[n % expected.size()];
      CHECK((values[n] == wanted || values[n] == doctest::Approx(wanted)));
    }
  }

  void check_error(int wanted_status, const std::string& message) const {
    INFO("wanted '", message, "' in: ", err);
    CHECK(status == wanted_status);
    CHECK(has(err, message));
    CHECK(std::ranges::count(err, '\n') == 1);
    if (wanted_status > 1) CHECK(out.empty());
  }
};

// Q = K = 0, so that each row of O is the mean of the V that it sees. Two rows, two keys, and
// dim 1.
Files pair_with(Files files = {}) {
  files.insert({{"q.npy", npy({2, 1})}, {"k.npy", npy({2, 1})}, {"v.npy", npy({2, 1}, {1, 2})}});
  return files;
}

// Four tokens of one head, in sequences of three, none and one.
Files packed_with(Files files = {}) {
  const std::string zeros = npy({4, 1, 1}), starts = npy({4}, {0, 3, 3, 4}, "<i8");
  files.insert({{"q.npy", zeros},
                {"k.npy", zeros},
                {"v.npy", npy({4, 1, 1}, {1, 2, 3, 4})},
                {"cu_seqlens_q.npy", starts},
                {"cu_seqlens_k.npy", starts}});
  return files;
}

TEST_CASE("flash: the report") {
  const Run run("--seq 40 --heads 2 --causal --backend cpu --iters 2");
  CHECK(run.status == 0);
  CHECK(run.err == "");
  for (const char* part : {"device", "cpu (asked for)", "LSE", "dV", "every element", "99th",
                           "TFLOP/s", "backward", "would take 6.4 kB", "PASSED"}) {
    CHECK_MESSAGE(has(run.out, part), part, " is not in ", run.out);
  }
  CHECK(has(Run("--seq 16 --heads 1 --backend emulated").out, "bank conflicts"));
  CHECK(has(Run("--help").out, "--kv-heads N"));
  CHECK(Run("--version").out == concat("flash ", version, "\n"));
}

TEST_CASE("flash: --json") {
  const Run timed("--seq 40 --backend cpu --iters 2 --json");
  CHECK(timed.out.starts_with(R"({"op": "attention", "backend": "cpu", "device": ")"));
  CHECK(timed.out.ends_with("}}\n"));
  for (const char* part :
       {R"("dtype": "bf16")", R"("check": {"passed": true)", R"("forward": {"ms": )",
        R"("backward": {"ms": )", R"("runs": 2, "tflops": )"}) {
    CHECK(has(timed.out, part));
  }
  CHECK(!has(Run("--seq 40 --iters 0 --json").out, R"("ms")"));
  CHECK(has(Run("--op softmax --seq 40 --hidden dense --iters 1 --json").out, R"("gbps": )"));
}

TEST_CASE("flash: the seed alone decides the inputs") {
  const std::string flags = "--seq 150 --dtype fp32 --backend cpu --deterministic --iters 0 --json";
  const auto check_of = [](const Run& run) {
    return run.out.substr(run.out.find("\"check\""), 150);
  };
  const std::string first = check_of(Run(flags));
  CHECK(first == check_of(Run(flags + " --layout bhsd", {}, "export OMP_NUM_THREADS=1")));
  CHECK(first != check_of(Run(flags + " --seed 1")));
}

TEST_CASE("flash: --sweep and --show-mask") {
  const Run sweep("--sweep --seq 200 --heads 1 --dim 8 --iters 1");
  CHECK(sweep.status == 0);
  CHECK(has(sweep.out, "\n128 "));
  CHECK(has(sweep.out, "\n200 "));
  CHECK(has(sweep.out, " 80 kB\n"));
  CHECK(has(Run("--sweep --seq 8 --iters 0 --json").out, R"("sweep": [{"op")"));

  const Run picture("--show-mask --seq 512 --heads 1 --mask sliding-window --window 256");
  CHECK(has(picture.out, "  +...\n  #+..\n  +#+.\n  .+#+\n"));
  CHECK(has(picture.out, ". skipped 7   + partial 6   # whole 3"));
}

TEST_CASE("flash: outputs take the layout of the inputs") {
  // Two heads, three keys and dim 1; O is the running mean of V, and dV the sum of P's columns.
  const auto check_layout = [](const std::string& flags, const Dims& dims, const Values& v,
                               const Values& o, const Dims& lse) {
    const Run run("--causal " + flags, {{"q.npy", npy(dims)},
                                        {"k.npy", npy(dims)},
                                        {"v.npy", npy(dims, v)},
                                        {"do.npy", npy(dims, {1})}});
    run.check_output("o.npy", dims, o);
    run.check_output("lse.npy", lse, {0, std::log(2), std::log(3)});
    run.check_output("dq.npy", dims, {0});
  };
  check_layout("", {1, 3, 2, 1}, {2, 20, 4, 40, 6, 60}, {2, 20, 3, 30, 4, 40}, {1, 2, 3});
  check_layout("--layout bhsd", {1, 2, 3, 1}, {2, 4, 6, 20, 40, 60}, {2, 3, 4, 20, 30, 40},
               {1, 2, 3});
  check_layout("--layout bhds", {1, 1, 2, 3}, {2, 4, 6, 20, 40, 60}, {2, 3, 4, 20, 30, 40},
               {1, 1, 3});
  check_layout("", {2, 3, 1}, {2, 4, 6, 20, 40, 60}, {2, 3, 4, 20, 30, 40}, {1, 2, 3});
  check_layout("--heads 1", {2, 3, 1}, {2, 4, 6, 20, 40, 60}, {2, 3, 4, 20, 30, 40}, {2, 1, 3});
  check_layout("", {3, 2}, {2, 20, 4, 40, 6, 60}, {2, 20, 3, 30, 4, 40}, {1, 1, 3});
}

TEST_CASE("flash: qkv.npy and packed sequences") {
  const Values qkv = {0, 0, 0, 0, 2, 20, 0, 0, 0, 0, 4, 40};
  Run("", {{"qkv.npy", npy({1, 2, 3, 2, 1}, qkv)}}).check_output("o.npy", {1, 2, 2, 1}, {3, 30});
  Run("--heads 2", {{"qkv.npy", npy({1, 2, 6}, qkv)}}).check_output("o.npy", {1, 2, 2, 1}, {3, 30});
  const Run packed("--causal", packed_with());
  packed.check_output("o.npy", {4, 1, 1}, {1, 1.5, 2, 4});
  packed.check_output("lse.npy", {1, 4}, {0, std::log(2), std::log(3), 0});
}

TEST_CASE("flash: every kind of mask file can hide a row") {
  for (Files files : {Files{{"ranges.npy", npy({1, 1, 2, 2}, {1, 0}, "<i4")}},
                      Files{{"ranges.npy", npy({1, 1, 2, 4}, {1, 1e12, 5, 2}, ">i8")}},
                      Files{{"bias.npy", npy({2, 1}, {0, -INFINITY}, "<f2")}},
                      Files{{"hidden.npy", npy({2, 2}, {0, 1}, "|b1", true)}},
                      Files{{"hidden.npy", npy({1, 1, 2, 1}, {0, 1}, "<i8")}}}) {
    files["do.npy"] = npy({2, 1}, {1});
    const Run run("", pair_with(files));
    run.check_output("o.npy", {2, 1}, {1.5, 0});
    run.check_output("lse.npy", {1, 1, 2}, {std::log(2), -INFINITY});
    run.check_output("dv.npy", {2, 1}, {0.5});
  }
}

TEST_CASE("flash: softmax from files") {
  const Dims dims = {1, 1, 2, 2};
  const Run run("--op softmax --scale 2", {{"x.npy", npy(dims, {0, std::log(3) / 2})},
                                           {"dy.npy", npy(dims, {0, 1})},
                                           {"hidden.npy", npy({2, 1}, {0, 1}, "|b1")}});
  run.check_output("y.npy", dims, {0.25, 0.75, 0, 0});
  run.check_output("dx.npy", dims, {-0.375, 0.375, 0, 0});
}

TEST_CASE("flash: the dtype is the files' unless it is given, and do.npy is optional") {
  const std::string half = npy({2, 1}, {1}, "<f2");
  CHECK(has(Run("", {{"q.npy", half}, {"k.npy", half}, {"v.npy", half}}).out, "fp16"));
  CHECK(has(Run("", pair_with({{"q.npy", npy({2, 1}, {1}, "<f8")}})).out, "fp32"));
  const Run rounded("--dtype bf16", pair_with({{"v.npy", npy({2, 1}, {1.001})}}));
  rounded.check_output("o.npy", {2, 1}, {1});
  CHECK(std::distance(fs::directory_iterator(rounded.folder + "/out"), {}) == 2);
}

TEST_CASE("flash: a failed check has status 1, and says why") {
  const std::string huge = npy({2, 64}, {3008}), ones = npy({2, 64}, {1});
  const Run run("--dtype bf16 --json",
                {{"q.npy", huge}, {"k.npy", huge}, {"v.npy", ones}, {"do.npy", ones}});
  run.check_error(1, "one fp32 LSE");
  CHECK(has(run.out, R"("passed": false)"));
}

TEST_CASE("flash: bad flags and shapes have status 2") {
  Run("--seq 0").check_error(2, "--seq '0'");
  Run("'--two\nlines'").check_error(2, "unknown flag");
  Run("--heads 6 --kv-heads 4").check_error(2, "multiple of kv_heads");
  Run("--batch 1M --heads 1M --seq 1").check_error(2, "batch * heads");
  Run("--seq 8 --mask document --docs 5,4").check_error(2, "adds up to 9");
  Run("--op softmax --backend hopper").check_error(2, "no hopper back end");
  Run("--in nowhere").check_error(2, "--in nowhere");
}

TEST_CASE("flash: bad files have status 2, and are named") {
  struct Case {
    std::string flags;
    Files files;
    std::string message;
  };
  const auto starts = [](const Values& v) { return npy({std::ssize(v)}, v, "<i4"); };
  const auto ranges = [](int columns, double row = 0) {
    return npy({1, 1, 2, columns}, {row}, "<i4");
  };
  const std::vector<Case> cases = {
      {"", {{"q.npy", npy({2, 1})}}, "k.npy is missing"},
      {"", {{"all.npz", "PK"}}, "does not read all.npz"},
      {"", pair_with({{"mask.npy", ""}}), "mask.npy would be ignored"},
      {"", pair_with({{"dO.npy", ""}}), "dO.npy would be ignored"},
      {"", pair_with({{"k.npy", npy({2, 1}).substr(0, 70)}}), "k.npy: it is cut short"},
      {"", pair_with({{"q.npy", npy({2, 1}, {0}, "<i4")}}), "q.npy: it must hold floats"},
      {"", pair_with({{"q.npy", npy({2})}}), "q.npy: its shape is (2,)"},
      {"", pair_with({{"k.npy", npy({2, 3})}}), "k.npy: its shape is (2, 3)"},
      {"", pair_with({{"v.npy", npy({3, 1})}}), "v.npy: its shape is (3, 1)"},
      {"", pair_with({{"v.npy", npy({2, 3})}}), "headdim != headdim_v"},
      {"", pair_with({{"do.npy", npy({1, 2})}}), "do.npy: its shape is (1, 2)"},
      {"--seq 3", pair_with(), "means --seq 2, not 3"},
      {"", pair_with({{"qkv.npy", npy({1, 2, 3, 1, 1})}}), "q.npy is there too"},
      {"", {{"qkv.npy", npy({1, 2, 6})}}, "give --heads"},
      {"--heads 4", {{"qkv.npy", npy({1, 2, 6})}}, "qkv.npy: its shape is (1, 2, 6)"},
      {"", pair_with({{"bias.npy", npy({3})}}), "broadcasts to (1, 1, 2, 2)"},
      {"", pair_with({{"bias.npy", npy({2}, {1}, "|b1")}}), "goes in hidden.npy"},
      {"", pair_with({{"hidden.npy", npy({2}, {-65504})}}), "goes in bias.npy"},
      {"", pair_with({{"ranges.npy", ranges(2, -1)}}), "ranges.npy: it holds -1"},
      {"", pair_with({{"ranges.npy", npy({1, 1, 2, 2})}}), "must hold integers"},
      {"", pair_with({{"ranges.npy", ranges(1)}}), "1 or 2 with --causal"},
      {"--causal", pair_with({{"ranges.npy", ranges(4)}}), "1 or 2 with --causal"},
      {"--mask document", pair_with({{"ranges.npy", ranges(2)}}), "not both"},
      {"", packed_with({{"v.npy", npy({4, 1, 2})}}), "headdim != headdim_v"},
      {"", packed_with({{"cu_seqlens_k.npy", starts({0, 3, 2, 4})}}), "k.npy: it falls"},
      {"", packed_with({{"cu_seqlens_q.npy", starts({0, 3, 3, 5})}}), "runs from 0 to 5"},
      {"", packed_with({{"cu_seqlens_q.npy", starts({1, 3, 3, 4})}}), "runs from 1 to 4"},
      {"", packed_with({{"cu_seqlens_k.npy", starts({0, 4})}}), "must be (4,)"},
      {"", packed_with({{"bias.npy", npy({4})}}), "cannot be combined"},
      {"--mask document", packed_with(), "cannot be combined"},
      {"", pair_with({{"cu_seqlens_q.npy", starts({0, 2})}}), "[tokens, heads, dim]"},
      {"--op softmax", {{"x.npy", npy({2, 2})}, {"dy.npy", npy({4})}}, "dy.npy: its shape"},
  };
  for (const Case& c : cases) Run(c.flags, c.files).check_error(2, c.message);
  Run("", {{"k.npy", ""}}, "mkfifo in/q.npy").check_error(2, "not a regular file");
}

TEST_CASE("flash: earlier results beside the inputs are mentioned, not refused") {
  const Run run("", pair_with({{"o.npy", ""}}));
  CHECK(run.status == 0);
  CHECK(has(run.err, "does not read o.npy"));
}

TEST_CASE("flash: what the machine cannot do has status 3") {
  Run("--batch 1k --heads 1k --seq 1M").check_error(3, "not enough memory: this problem needs");
  Run("--op softmax --seq 1024M").check_error(3, "not enough memory");
  Run("--backend cuda", {}, "export CUDA_VISIBLE_DEVICES=").check_error(3, "--backend cpu");
  Run("--seq 8 --iters 0 >/dev/full").check_error(3, "stdout");

  // A sparse file: its terabyte is really there, but takes no disk.
  const std::string header =
      npy_with_header("{'descr': '<f4', 'fortran_order': False, 'shape': (500000, 500000)}");
  Run("--op softmax", {{"x.npy", header}}, "truncate -s +1000000000000 in/x.npy")
      .check_error(3, "needs 2 TB");
}

#ifdef __SANITIZE_ADDRESS__
constexpr bool reserves_terabytes = true;
#else
constexpr bool reserves_terabytes = false;
#endif
TEST_CASE("flash: a memory cap is respected" * doctest::skip(reserves_terabytes)) {
  for (const char* cap : {"ulimit -v 500000", "ulimit -d 500000"}) {
    const std::string before = concat(cap, " && export OMP_NUM_THREADS=2");
    Run("--batch 64 --seq 2k", {}, before).check_error(3, "this problem needs 1.");
    CHECK(Run("--seq 64 --iters 0 --backend cpu", {}, before).status == 0);
  }
}

TEST_CASE("flash: --out is written whole or not at all") {
  Run("--seq 8 --out out/below", {}, "touch out").check_error(3, "cannot write out/below");

  // O, LSE and dQ fit under the cap on a file's size, and dK does not.
  const Run full("--seq 1 --seq-k 500 --heads 1 --iters 0 --out out", {},
                 "mkdir out && echo old >out/o.npy && ulimit -f 8");
  full.check_error(3, "cannot write out/dk.npy");
  CHECK(std::distance(fs::directory_iterator(full.folder + "/out"), {}) == 1);
  CHECK(fs::file_size(full.folder + "/out/o.npy") == 4);
}

}  // namespace
}  // namespace flash::cli

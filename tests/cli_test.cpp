// The executable as a user meets it: files in, files out, messages and exit statuses.
#include <doctest/doctest.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

#include "tests/cases.h"
#include "tests/npy_bytes.h"

namespace flash::cli {
namespace {

namespace fs = std::filesystem;
using Values = std::vector<double>;
using Files = std::map<std::string, std::string>;

bool has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

// One run of `flash`, in a new folder whose in/ holds `files`. `before` is a shell command to run
// there first, in which $FLASH is the program.
struct Run {
  std::string folder = fs::temp_directory_path() / "flash tést XXXXXX";
  int status = 0;  // or minus the signal that ended it
  std::string out, err;

  explicit Run(const std::string& flags, const Files& files = {}, const std::string& before = ":") {
    REQUIRE(mkdtemp(folder.data()));
    fs::create_directory(folder + "/in");
    for (const auto& [name, bytes] : files) std::ofstream(concat(folder, "/in/", name)) << bytes;
    const char* program = std::getenv("FLASH");
    const std::string in = concat("--iters 0 --in '", folder, "/in' ");
    const char* out_flag = has(flags, "--check") || has(flags, "--show-mask") ? "" : "--out out ";
    const std::string command = concat(
        "FLASH='", fs::absolute(program ? program : "flash").string(), "' && cd '", folder, "' && ",
        before, " && exec \"$FLASH\" >stdout 2>stderr ", files.empty() ? "" : in + out_flag, flags);
    // NOLINTNEXTLINE(bugprone-command-processor): the tests need a shell, for ulimit and >
    const int result = std::system(command.c_str());
    status = WIFEXITED(result) ? WEXITSTATUS(result) : -WTERMSIG(result);
    std::getline(std::ifstream(folder + "/stdout"), out, '\0');
    std::getline(std::ifstream(folder + "/stderr"), err, '\0');
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() { fs::remove_all(folder); }

  void check_report(std::initializer_list<const char*> parts) const {
    INFO(out, err);
    CHECK(status == 0);
    for (const char* part : parts) CHECK_MESSAGE(has(out, part), "it lacks ", std::string(part));
  }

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
  CHECK(run.err == "");
  run.check_report({"device", "cpu (asked for)", "LSE", "dV", "every element", "worst at batch 0",
                    "99th", "TFLOP/s", "backward", "would take 6.4 kB", "\nPASSED\n"});
  CHECK(!has(run.out, "note"));
  Run("--seq 16 --heads 1 --backend emulated").check_report({"bank conflicts"});
  Run("--help").check_report({"--kv-heads N", "--check DIR"});
  CHECK(Run("--version").out == concat("flash ", version, "\n"));
}

TEST_CASE("flash: --json") {
  const Run timed("--seq 40 --backend cpu --iters 2 --json");
  CHECK(timed.out.starts_with(R"({"op": "attention", "backend": "cpu", "device": ")"));
  CHECK(timed.out.ends_with("}}\n"));
  timed.check_report({R"("dtype": "bf16")", R"("check": {"passed": true, "sampled": false)",
                      R"("O": {"error": )", R"("batch": 0, "head": )", R"("notes": [])",
                      R"("forward": {"ms": )", R"("backward": {"ms": )",
                      R"("runs": 2, "tflops": )"});

  const Run untimed("--seq 40 --iters 0 --json");
  untimed.check_report({R"("passed": true)", R"("memory": {"bytes": )"});
  CHECK(!has(untimed.out, R"("ms")"));
  Run("--op softmax --seq 40 --hidden dense --iters 1 --json")
      .check_report({R"("mask": "bool mask")", R"("gbps": )", R"("copy": {"ms": )"});
  Run("--seq 16 --heads 1 --backend emulated --json")
      .check_report({R"("traffic": {"forward": {"global_bytes_read": )"});
}

TEST_CASE("flash: --backend simple runs on the GPU, or else on the emulator") {
  const std::string flags = "--backend simple --seq 70 --heads 2 --dim 16 --causal --iters 1";
  Run(flags).check_report({"simple (", "  dV ", "  backward ", "PASSED"});
  Run(flags + " --json", {}, "export CUDA_VISIBLE_DEVICES=")
      .check_report({R"("backend": "simple")", "on the emulator: ", R"("passed": true)"});
  Run(flags + " --sweep").check_report({"\nsimple ", "\n70 "});
  for (const char* lacking :
       {"--mask sliding-window", "--bias dense", "--kv-heads 1", "--seq-k 9"}) {
    Run(concat(flags, " ", lacking)).check_error(2, "simple.cu has no ");
  }
  Run("--op softmax --backend simple").check_error(2, "no simple back end");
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
  Run("--sweep --seq 8 --iters 0 --json").check_report({R"("sweep": [{"op")"});
  Run("--sweep --seq 200 --heads 1 --dim 8 --iters 0 --seq-k 77")
      .check_report({"seq_k 77, dim 8", "\nPASSED\n"});

  // At 128, the documents are 64 and 64 long.
  const std::string documents =
      "--sweep --heads 1 --dim 8 --iters 0 --mask document --docs 64,192 ";
  Run(documents + "--seq 256 --json").check_report({R"("visible": 0.5,)", R"("visible": 0.625,)"});
  Run(documents + "--seq 255").check_error(2, "adds up to 256, but there are only 255 keys");

  const Run picture("--show-mask --seq 512 --heads 1 --mask sliding-window --window 256");
  CHECK(has(picture.out, "  +...\n  #+..\n  +#+.\n  .+#+\n"));
  CHECK(has(picture.out, ". skipped 7   + partial 6   # whole 3"));
}

TEST_CASE("flash: --ladder counts what each idea saves, on the emulator") {
  const Run run("--ladder --backend emulated --seq 200 --causal --json");
  run.check_report({R"("seq": 200)", R"("file": "backward.cu")", R"("file": "hopper.cu")"});
  CHECK(!has(run.out, R"("passed": false)"));
  const auto count = [&](const std::string& idea, const std::string& key) {
    const size_t step = run.out.find(R"("idea": ")" + idea);
    REQUIRE(step != std::string::npos);
    return std::stoll(run.out.substr(run.out.find('"' + key + '"', step) + key.size() + 3));
  };
  for (const char* idea : {"textbook", "tensor cores", "TMA", "the library"}) {
    const int element_bytes = idea == std::string("textbook") ? 4 : 2;
    CHECK(count(idea, "global_bytes_written") >= 200 * (64 * element_bytes + 4));  // O and LSE
    CHECK((count(idea, "mma") > 0) == (element_bytes == 2));
  }
  CHECK(count("tensor cores", "bank_conflicts") > 0);
  CHECK(count("a swizzle", "bank_conflicts") == 0);
  CHECK(count("a swizzle", "overlapped_mma") == 0);
  CHECK(count("copies overlap", "overlapped_mma") > 0);
}

TEST_CASE("flash: --ladder's tables, on the GPU if there is one") {
  Run("--ladder --seq 70")
      .check_report(
          {"ladder, forward", "ladder, backward", "  simple.cu ", "the library", "PASSED"});
  Run("--seq 8 --backend cpu --iters 0").check_report({"--ladder shows"});
  for (const char* flags : {"--dtype fp16", "--dim 32", "--scale -1", "--kv-heads 4", "--seq-k 9",
                            "--mask document", "--bias padding"}) {
    Run(concat("--ladder ", flags)).check_error(2, "the lessons, which take bf16");
  }
}

TEST_CASE("flash: --show-mask judges a dense mask or bias by its values") {
  // The second tile of rows is one row. It sees the first 128 keys, and half of the next 128.
  const auto draw = [](const char* name, const char* type, double hidden, double shown) {
    Values mask(129 * 384, hidden);
    for (int i = 0; i < 129; i++) std::fill_n(&mask[i * 384], i < 128 ? 128 : 192, shown);
    const std::string keys = npy({384, 1});
    const Run run("--show-mask", {{"q.npy", npy({129, 1})},
                                  {"k.npy", keys},
                                  {"v.npy", keys},
                                  {name, npy({129, 384}, mask, type)}});
    REQUIRE(run.status == 0);
    return run.out.substr(run.out.find("\n\n") + 2, 12);
  };
  CHECK(draw("hidden.npy", "|b1", 1, 0) == "  #..\n  #+.\n");
  CHECK(draw("bias.npy", "<f4", -INFINITY, 0) == "  #..\n  #+.\n");
  CHECK(draw("bias.npy", "<f4", -1e9, 0) == "  #..\n  #+.\n");
  CHECK(draw("bias.npy", "<f4", -INFINITY, 0.5) == "  +..\n  ++.\n");
  CHECK(draw("bias.npy", "<f4", -1e9, -1e9) == "  +++\n  +++\n");  // these rows attend to them all
}

TEST_CASE("flash: results take the layout of the inputs, in --out and in --check") {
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

    const Files given = {{"q.npy", npy(dims)},
                         {"k.npy", npy(dims)},
                         {"v.npy", npy(dims, v)},
                         {"o.npy", npy(dims, o)},
                         {"lse.npy", npy(lse, {0, std::log(2), std::log(3)})}};
    Run("--causal --check in " + flags, given).check_report({"  O ", "  LSE ", "PASSED"});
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

TEST_CASE("flash: files as people name and save them") {
  const auto saved = [](const Values& values) { return npy({2, 1}, values, "<V2"); };
  for (const auto& [q, k, v, d_o, o, dv] :
       {std::array{"Q.npy", "K.npy", "V.NPY", "dO.npy", "out.npy", "dV.npy"},
        std::array{"query.npy", "key.npy", "value.npy", "grad_output.npy", "O.npy",
                   "v_grad.npy"}}) {
    Files files = {{q, saved({0})},   {k, saved({0})},   {v, saved({1, 2})},
                   {d_o, saved({1})}, {o, saved({1.5})}, {dv, saved({1})}};
    Run("--check in", files).check_report({"bf16", "  O ", "  dV ", "PASSED"});
    Run("--out=~/x", files, "export HOME=\"$PWD\" && ln -s x out")
        .check_output("dv.npy", {2, 1}, {1});
    files[dv] = saved({2});
    Run("--check in", files).check_error(1, "failed the check: dV");
  }
  for (const Dims& dims : {Dims{2}, Dims{1, 1, 2, 1}}) {
    Run("--check in", pair_with({{"softmax_lse.npy", npy(dims, {std::log(2)})}}))
        .check_report({"  LSE "});
  }
  Files packed = packed_with();
  packed["cu_seqlens.npy"] = packed.extract("cu_seqlens_q.npy").mapped();
  packed.erase("cu_seqlens_k.npy");
  Run("", packed).check_output("o.npy", {4, 1, 1}, {2, 2, 2, 4});
}

TEST_CASE("flash: --check compares every row, and a sample says that it is one") {
  constexpr int rows = 12'000;
  const std::string zeros = npy({rows, 1}), ones = npy({rows, 1}, {1});
  Files files = {{"q.npy", zeros}, {"k.npy", zeros}, {"v.npy", ones}, {"o.npy", ones}};
  Run("--causal --check in --sample", files).check_report({"\nPASSED (sampled)\n"});
  Values o(rows, 1);
  o[7001] = -1;
  files["o.npy"] = npy({rows, 1}, o);
  const Run all("--causal --check in", files);
  all.check_error(1, "row 7001");
  CHECK(all.out.ends_with("\nFAILED\n"));
  Run("--seq 8k --heads 1 --dim 8 --iters 0")
      .check_report({"sampled: ", " of 8192 rows", "\nPASSED (sampled)\n"});
}

TEST_CASE("flash: a failed check has status 1, and says why") {
  const std::string huge = npy({2, 64}, {1e30}), ones = npy({2, 64}, {1});
  const Run run("--dtype bf16 --json",
                {{"q.npy", huge}, {"k.npy", huge}, {"v.npy", ones}, {"do.npy", ones}});
  run.check_error(1, "O is wrong in 2 of the 2 rows");
  CHECK(has(run.out, "one fp32 LSE"));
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
      {"", {{"all.npz", "PK"}}, "does not read all.npz; unpack it with: python3 -m zipfile -e '"},
      {"--in in/all.npz", {{"all.npz", "PK"}}, "python3 -m zipfile -e 'in/all.npz' 'in/all'"},
      {"", pair_with({{"bias.pt", "PK"}}), "bias.pt would be ignored; save it as bias.npy"},
      {"", pair_with({{"Query.npy", ""}}), "Query.npy, q.npy all mean q.npy"},
      {"", pair_with({{"mask.npy", ""}}), "mask.npy would be ignored"},
      {"", pair_with({{"d0.npy", ""}}), "d0.npy would be ignored"},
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

TEST_CASE("flash: a value that does not fit the dtype is refused") {
  const auto filled = [](double x) { return npy({2, 1}, {x}, "<f8"); };
  for (const char* name : {"q.npy", "k.npy", "v.npy", "do.npy"}) {
    Run("--dtype fp16", pair_with({{name, npy({2, 1}, {1, 1e6})}}))
        .check_error(2, concat(name, ": its largest value, 1e+06, does not fit fp16"));
  }
  Run("--dtype fp16", pair_with({{"q.npy", filled(-65520)}})).check_error(2, "does not fit fp16");
  Run("--dtype fp16", pair_with({{"do.npy", filled(1e-9)}})).check_error(2, "does not fit fp16");
  Run("--dtype bf16", pair_with({{"v.npy", filled(3.4e38)}})).check_error(2, "does not fit bf16");
  Run("", pair_with({{"k.npy", filled(1e39)}})).check_error(2, "does not fit fp32");
  Run("", pair_with({{"bias.npy", filled(1e39)}})).check_error(2, "bias.npy: its largest");
  Run("--dtype fp16", {{"qkv.npy", npy({1, 1, 3, 1, 1}, {0, 0, 1e6})}}).check_error(2, "not fit");
  Run("--op softmax --dtype fp16", {{"x.npy", filled(1e6)}}).check_error(2, "x.npy: its largest");
  Run("--op softmax --dtype fp16 --scale 1e-6", {{"x.npy", npy({2}, {0, -1e6})}})
      .check_error(2, "does not fit fp16");

  // The largest that rounds to a finite number fits, and a score that only hides may become -inf.
  Run("--dtype fp16", pair_with({{"v.npy", filled(65519)}})).check_output("o.npy", {2, 1}, {65504});
  Run("", pair_with({{"bias.npy", npy({2}, {0, -1e300}, "<f8")}}))
      .check_output("o.npy", {2, 1}, {1});
  Run("--op softmax --dtype fp16", {{"x.npy", npy({2}, {0, -1e9})}})
      .check_output("y.npy", {2}, {1, 0});
}

TEST_CASE("flash: a pass that shows little says so, and why") {
  const Files nan = pair_with({{"q.npy", npy({2, 1}, {NAN})}});
  const Files hidden = pair_with({{"hidden.npy", npy({2, 2}, {1}, "|b1")}});
  Run("", nan).check_report({"\nnote ", "NaN", "2 of the 2 rows"});
  Run("", hidden).check_report({"\nnote ", "2 of the 2 rows", "see no key"});
  Run("--json", nan).check_report({R"("notes": [")", "NaN"});
}

TEST_CASE("flash: the inputs that it makes itself pass, even where masks combine") {
  for (const char* masks :
       {"--bias dense --mask causal-document", "--bias dense --hidden dense --causal",
        "--bias padding --mask sliding-window --window 2", "--bias dense --causal --seq-k 90",
        "--bias padding --mask document --docs 97", "--bias dense --seq-k 2"}) {
    CAPTURE(std::string(masks));
    const Run run(concat("--dtype fp32 --seq 100 --batch 2 --heads 2 --iters 0 ", masks));
    run.check_report({"PASSED"});
    CHECK(!has(run.out, "zeros would pass"));
  }
}

TEST_CASE("flash: results beside the inputs are not checked without --check, and it says so") {
  const Files files = pair_with({{"o.npy", npy({2, 1}, {NAN})}});
  const Run run("", files);
  run.check_report({"\nnote ", "does not read o.npy", "not checked without --check", "PASSED"});
  CHECK(has(run.err, "does not read o.npy"));
  Run("--json", files).check_report({R"("notes": ["--in does not read o.npy)"});
  Run("--check in", files).check_error(1, "the results failed the check: O");
}

TEST_CASE("flash: --check judges whichever results are there") {
  const Values ln2 = {std::log(2)};
  const Files right = {{"o.npy", npy({2, 1}, {1.5}, "<f2")},
                       {"lse.npy", npy({1, 1, 2}, ln2, ">f8")},
                       {"dq.npy", npy({2, 1}, {0})},
                       {"dk.npy", npy({2, 1}, {0})},
                       {"dv.npy", npy({2, 1}, {3})}};
  for (const auto& [name, bytes] : right) {
    const std::string file = name;
    CAPTURE(file);
    Files files = pair_with({{name, bytes}, {"do.npy", npy({2, 1}, {2, 4})}});
    const Run run("--check in", files);
    run.check_report({"none (judging the results in in)", "so not checked: ", "PASSED"});
    CHECK(run.err == "");
    CHECK(run.out.find("worst at") == run.out.rfind("worst at"));
    CHECK(!has(run.out, name));

    files[name] = npy(name == "lse.npy" ? Dims{1, 1, 2} : Dims{2, 1}, {0.25});
    const Run wrong("--check in", files);
    wrong.check_error(1, "the results failed the check");
    CHECK(wrong.out.ends_with("give --dtype bf16 or fp16.\n\nFAILED\n"));
  }

  const Run json("--check in --json", pair_with({{"o.npy", npy({2, 1}, {1.5, 1.75})}}));
  CHECK(json.status == 1);
  for (const char* part : {R"("backend": "none")", R"("O": {"error": 0.25, )", R"("row": 1})"}) {
    CHECK_MESSAGE(has(json.out, part), json.out);
  }
}

TEST_CASE("flash: --check takes results as given, and does not round them to the dtype") {
  const Files files = pair_with({{"o.npy", npy({2, 1}, {1.5 + 0x1p-10})}});
  Run("--check in --dtype bf16 --json", files).check_report({R"("O": {"error": 0.0009765625)"});
  Run("--check in", files).check_error(1, "failed the check: O");
  Run("--check in --dtype fp16", pair_with({{"o.npy", npy({2, 1}, {1e300}, "<f8")}}))
      .check_error(1, "failed the check: O");
}

TEST_CASE("flash: --check passes what --out wrote, in every form, and finds one wrong element") {
  const auto varied = [](const Dims& dims, double seed) {
    Values values(101);
    for (double& x : values) x = std::sin(seed *= 1.1);
    return npy(dims, values);
  };
  const auto separate = [&](const Dims& rows, const Dims& keys, Files files = {}) {
    files.insert({{"q.npy", varied(rows, 1)},
                  {"k.npy", varied(keys, 2)},
                  {"v.npy", varied(keys, 3)},
                  {"do.npy", varied(rows, 4)}});
    return files;
  };
  const std::string starts = npy({3}, {0, 2, 5}, "<i4");
  const Files packing = {{"cu_seqlens_q.npy", starts}, {"cu_seqlens_k.npy", starts}};
  const Files masks = {{"bias.npy", varied({4, 5, 7}, 5)},
                       {"hidden.npy", npy({5, 7}, {0, 0, 1}, "|b1")},
                       {"ranges.npy", npy({7, 2}, {4, 0, 5, 1}, "<i4")}};
  Files packed_qkv = packing;
  packed_qkv.insert({{"qkv.npy", varied({5, 3, 2, 3}, 1)}, {"do.npy", varied({5, 2, 3}, 2)}});
  const std::vector<std::pair<std::string, Files>> cases = {
      {"", separate({2, 5, 4, 3}, {2, 7, 2, 3}, masks)},
      {"--layout bhsd --causal --dtype fp16", separate({2, 4, 5, 3}, {2, 2, 7, 3})},
      {"--layout bhds --bias dense", separate({2, 4, 3, 5}, {2, 2, 3, 7})},
      {"--batch 2 --mask document --dtype bf16", separate({4, 5, 3}, {4, 7, 3})},
      {"--causal", separate({5, 4, 3}, {5, 2, 3}, packing)},
      {"--heads 2", {{"qkv.npy", varied({2, 5, 18}, 1)}, {"do.npy", varied({2, 5, 6}, 2)}}},
      {"", packed_qkv},
      {"--op softmax --causal",
       {{"x.npy", varied({2, 5, 7}, 1)}, {"dy.npy", varied({2, 5, 7}, 2)}}}};
  for (const auto& [flags, files] : cases) {
    const std::string which = concat(flags, " ", files.begin()->first);
    CAPTURE(which);
    const std::string write = concat("\"$FLASH\" --in in --out theirs --iters 0 >log ", flags);
    const Run run("--check theirs " + flags, files, write + " && cp -r theirs copy");
    run.check_report({"every element", "PASSED"});
    CHECK(!has(run.out, "not checked"));
    for (const auto& entry : fs::directory_iterator(run.folder + "/theirs")) {
      const NpyFile copy(fs::path(run.folder) / "copy" / entry.path().filename());
      CHECK(values_of(NpyFile(entry.path())) == values_of(copy));
    }

    // The file's last element becomes 48.6, which is what the bytes BBBB mean as a float.
    const std::string last = has(flags, "softmax") ? "theirs/dx.npy" : "theirs/dk.npy";
    Run("--check theirs " + flags, files,
        concat(write, " && truncate -s -4 ", last, " && printf BBBB >>", last))
        .check_error(1, has(flags, "softmax") ? "check: dx" : "check: dK");
  }
}

#if defined(FLASH_CUDA) && defined(__GLIBC__)
TEST_CASE("flash: --check does not even look for a GPU's driver") {
  const Files files = pair_with({{"o.npy", npy({2, 1}, {1.5})}});
  const Run run("--check in", files, "export LD_DEBUG=libs");
  run.check_report({"PASSED"});
  CHECK(!has(run.err, "libcuda.so"));
  CHECK(has(Run("", files, "export LD_DEBUG=libs").err, "libcuda.so"));
}
#endif

TEST_CASE("flash: --check refuses results that are missing, misshapen or unreadable") {
  const auto refused = [](const Files& results, const std::string& message) {
    Run("--check in", pair_with(results)).check_error(2, message);
  };
  refused({}, "--check in has no results: save any of o.npy, lse.npy there");
  refused({{"o.npy", npy({1, 2})}}, "o.npy: its shape is (1, 2), but must be (2, 1)");
  refused({{"lse.npy", npy({2, 1})}}, "lse.npy: its shape is (2, 1), but must be (1, 1, 2)");
  refused({{"o.npy", npy({2, 1}, {1}, "<i4")}}, "o.npy: it must hold floats");
  refused({{"o.npy", npy({2, 1}).substr(0, 70)}}, "o.npy: it is cut short");
  refused({{"dq.npy", npy({2, 1})}}, "dq.npy: a gradient cannot be checked without");
  Run("--check nowhere", pair_with()).check_error(2, "--check nowhere: No such file");
  Run("--check in/q.npy", pair_with()).check_error(2, "give a folder of .npy files");
  Run("--check theirs", pair_with(), "mkdir theirs && touch theirs/dQ2.npy")
      .check_error(2, "--check theirs: dQ2.npy would be ignored");
  Run("--op softmax --check in", {{"x.npy", npy({2})}, {"dx.npy", npy({2})}})
      .check_error(2, "/dy.npy");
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

constexpr bool reserves_terabytes = test::sanitized;
TEST_CASE("flash: a memory cap is respected" * doctest::skip(reserves_terabytes)) {
  for (const char* cap : {"ulimit -v 500000", "ulimit -d 500000"}) {
    const std::string before = concat(cap, " && export OMP_NUM_THREADS=2");
    Run("--batch 64 --seq 2k", {}, before).check_error(3, "this problem needs 1.");
    CHECK(Run("--seq 64 --iters 0 --backend cpu", {}, before).status == 0);
  }
}

TEST_CASE("flash: --show-mask needs memory for the mask alone" *
          doctest::skip(reserves_terabytes)) {
  const char* cap = "ulimit -v 500000 && export OMP_NUM_THREADS=2";
  Run("--show-mask --seq 1M --mask sliding-window --json", {}, cap)
      .check_report({R"("partial": 15360)"});  // the diagonal, and the window's far edge
  // These 2^38 tiles would take minutes, if each were looked at.
  Run("--show-mask --seq 64M --causal --json", {}, concat(cap, " && ulimit -t 20"))
      .check_report({R"("skipped": 137438691328, "partial": 524288, "whole": 137438691328)"});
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

TEST_CASE("flash: a signal during --out leaves no temporary file, and the old results") {
  // dQ's temporary file is a pipe, which keeps `flash` writing until the signal has been sent.
  const auto old_handler = std::signal(SIGINT, SIG_DFL);  // a test in the background ignores it
  for (const int signal : {SIGINT, SIGTERM}) {
    const Run run("--seq 512 --heads 1 --seq-k 1 --iters 0 --backend cpu --out out", {},
                  concat("mkdir out && echo old >out/o.npy && mkfifo out/.dq.npy.$$.part && { ",
                         "timeout 60 sh -c \"exec <out/.dq.npy.$$.part; kill -", signal,
                         " $$; cat\" >/dev/null & }"));
    CHECK(run.status == -signal);
    CHECK(run.err == "");
    CHECK(std::distance(fs::directory_iterator(run.folder + "/out"), {}) == 1);
    CHECK(fs::file_size(run.folder + "/out/o.npy") == 4);
  }
  std::signal(SIGINT, old_handler);
}

TEST_CASE(
    "flash: a forward-only run neither mixes with an earlier run's gradients nor deletes them") {
  const Run run("", pair_with(), "mkdir out && touch out/dq.npy out/dV.npy");
  run.check_error(2, "are from an earlier run: dV.npy, dq.npy");
  CHECK(fs::exists(run.folder + "/out/dq.npy"));
  CHECK(!fs::exists(run.folder + "/out/o.npy"));
}

TEST_CASE("flash: runs take turns at a folder") {
  // The other run has the folder for a while, and writes as it leaves.
  const auto other_run = [](const char* folder, const char* writing) {
    return concat("mkdir -p ", folder, " && exec 9<", folder, " && flock 9 && { (sleep 0.5; ",
                  writing, ") & } && exec 9<&-");
  };
  const Run second("", pair_with(), other_run("out", "echo old >out/o.npy; touch left"));
  CHECK(fs::exists(second.folder + "/left"));
  second.check_output("o.npy", {2, 1}, {1.5});
  Run("", pair_with(), other_run("out", "touch out/dq.npy")).check_error(2, "an earlier run");
  Run("--check theirs", pair_with({{"o.npy", npy({2, 1}, {1.5})}}),
      other_run("theirs", "cp in/o.npy theirs"))
      .check_report({"PASSED"});
}

}  // namespace
}  // namespace flash::cli

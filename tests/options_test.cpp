// Flags as people type them, and the ones that must be refused.
#include "support/cli/options.h"

#include <doctest/doctest.h>
#include <pwd.h>

#include "support/common/text.h"

namespace flash::cli {
namespace {

Options parse(const std::string& line) {
  Texts words;
  std::istringstream stream(line);
  for (std::string word; stream >> word;) words.push_back(word);
  return parse_options(words);
}

void check_refused(const std::string& line, const char* message) {
  CAPTURE(line);
  CHECK_THROWS_WITH_AS(parse(line), doctest::Contains(message), Failure);
}

TEST_CASE("options: every spelling of a value") {
  for (const char* line : {"--seq 8192", "--seq=8192", "--seq 8k", "--seq 8K", "--seq_len 8192"}) {
    CHECK(parse(line).seq == 8192);
  }
  for (const char* line : {"--dtype FP16", "--dtype float16", "--dtype=half"}) {
    CHECK(parse(line).dtype == Dtype::fp16);
  }
  CHECK(parse("--dtype bfloat16").dtype == Dtype::bf16);
  CHECK(parse("--dtype float32").dtype == Dtype::fp32);
  CHECK(parse("--seq-k 1M").seq_k == 1 << 20);
  CHECK(parse("--batch_size 3 --kv_heads 2").batch == 3);
  CHECK(parse("--mask Sliding_Window").mask->name == "sliding-window");
  CHECK(parse("--mask document --docs 3,1k,5").mask_sizes.docs == std::vector{3, 1024, 5});
  CHECK(parse("--scale -1e-2").scale == -0.01F);
  CHECK(parse("--scale 0").scale == 0);
  CHECK(parse("--iters 0").iters == 0);
  CHECK(parse("--seed 18446744073709551615").seed == UINT64_MAX);
  CHECK(parse("--in My_Files/a=b").in == "My_Files/a=b");
}

TEST_CASE("options: ~ is the home folder, where a shell would have left it") {
  const char* home = std::getenv("HOME");
  CHECK(parse("--out=~/x").out == concat(home ? home : getpwuid(getuid())->pw_dir, "/x"));
  CHECK(parse("--in=~ --check=~/").check == parse("--in ~").in + "/");
  CHECK(parse("--in=~root/x").in == concat(getpwnam("root")->pw_dir, "/x"));
  for (const char* path : {"./~/x", "x~", "~no-such-user/x"})
    CHECK(parse(concat("--out ", path)).out == path);
}

TEST_CASE("options: a switch may be given a truth value") {
  for (const char* line : {"--causal", "--masking", "--masking True", "--masking --json",
                           "--causal=1", "--mask causal", "--mask qk-sparse"}) {
    CHECK(parse(line).causal);
  }
  for (const char* line : {"", "--masking False", "--masking=false", "--mask document"}) {
    CHECK(!parse(line).causal);
  }
}

TEST_CASE("options: an unknown word is quoted back with the valid ones") {
  check_refused("--sequence 4", "'--sequence': use one of --op, --seq, ");
  check_refused("8192", "'8192'");
  check_refused("--dtype int8", "'int8': use one of bf16, fp16, fp32");
  check_refused("--mask banded", "'banded': use one of full, causal, sliding-window");
  check_refused("--backend tpu", "auto, cpu, cuda, hopper, emulated");
  check_refused("--masking maybe", "'maybe': use one of false, true");
}

TEST_CASE("options: bad numbers") {
  for (const char* size : {"0", "-4", "12x", "1.5", "1e3", "k", "8kk", "0x10", "1073741825",
                           "4294967297", "18014398509481985k", "99999999999999999999"}) {
    check_refused(concat("--seq ", size), "give a whole number from 1 to 1073741824");
  }
  for (const char* scale : {"nan", "inf", "-inf", "1e39", "1/8", "0.5x"}) {
    check_refused(concat("--scale ", scale), "finite number");
  }
  check_refused("--dim 257", "from 1 to 256");
  check_refused("--iters -1", "from 0 to");
  check_refused("--mask document --docs 4,,4", "whole number");
  for (const char* line : {"--seq", "--seq=", "--seq --causal", "--in"}) {
    check_refused(line, "needs a value");
  }
}

TEST_CASE("options: flags that contradict one another, or would do nothing") {
  check_refused("--causal --mask document", "cannot be causal");
  check_refused("--window 8", "has no window");
  check_refused("--mask sliding-window --docs 4", "has no documents");
  check_refused("--sweep --in here", "--sweep");
  check_refused("--show-mask --out there", "--show-mask");
  check_refused("--ladder --out there", "--ladder makes its own");
  check_refused("--ladder --op softmax", "--ladder climbs");
  check_refused("--sample", "only --check");
  check_refused("--check theirs", "give --in");
  for (const char* flag : {"--out b", "--sweep", "--show-mask", "--backend cpu", "--iters 1"}) {
    check_refused(concat("--in a --check a ", flag), "--check only judges files");
  }
  check_refused("--op softmax --mask document", "softmax takes no pattern");
  check_refused("--op softmax --dim 64", "drop --dim");
}

}  // namespace
}  // namespace flash::cli

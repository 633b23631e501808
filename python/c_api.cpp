// What flash_ref calls through ctypes: flash.h, the patterns, the check and the trials.
#include <optional>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "python/record.h"
#include "support/check/trials.h"
#include "support/common/json.h"
#include "support/common/patterns.h"

namespace {

using namespace flash;
using namespace flash::python;

thread_local std::string last_text;  // an error or an answer, until this thread's next one
thread_local std::optional<TrialData> last_trial;

int64_t result(const Status& status) {
  if (!status) last_text = status.message;
  return -status.code;
}

const char* answer(const Json& json) {
  last_text = json.text();
  return last_text.c_str();
}

Launch launch_of(const Layout& layout, const Addresses& at) {
#ifdef _OPENMP
  // OpenMP keeps a count for each calling thread, and a new thread starts with every core.
  if (!layout.on_gpu) omp_set_num_threads(int(at.threads));
#endif
  return {layout.on_gpu != 0, Backend(layout.backend), layout.on_gpu ? at.stream : nullptr,
          at.workspace, at.workspace_bytes};
}

std::array<Candidate, 5> results_in(const Record& r) {
  const auto at = [&](Slot slot) { return Candidate{r.view<const void>(slot), r.dtype(slot)}; };
  return {at(o), at(lse), at(dq), at(dk), at(dv)};
}

}  // namespace

extern "C" {

const char* flash_version() { return version; }
const char* flash_last_error() { return last_text.c_str(); }

// A pass is the backward if the record has dO. It returns 0 once it has run, or minus its
// Status::Code. A positive result is the size of the workspace that it lacks: nothing has run, and
// the caller tries again with that much.
int64_t flash_attention(const Layout& layout, const Addresses& at) {
  const Record record = {layout, at};
  const Attention p = record.attention();
  const Gradients g = record.gradients();
  const Launch launch = launch_of(layout, at);
  const Status status = g.d_o.data ? backward(p, g, launch) : forward(p, launch);
  if (status) return 0;
  const Plan plan = g.d_o.data ? plan_backward(p, g, launch) : plan_forward(p, launch);
  const bool lacks_workspace = plan.status && plan.workspace_bytes > launch.workspace_bytes;
  return lacks_workspace ? int64_t(plan.workspace_bytes) : result(status);
}

int64_t flash_softmax(const Layout& layout, const Addresses& at) {
  const Record record = {layout, at};
  const Softmax p = record.softmax();
  const Gradients g = record.gradients();
  const Launch launch = launch_of(layout, at);
  return result(g.d_o.data ? backward(p, {g.d_o, g.dq}, launch) : forward(p, launch));
}

const char* flash_patterns() {
  Json table;
  for (const MaskPattern& pattern : patterns) {
    Texts arguments;
    if (pattern.sized_by & MaskPattern::window) arguments.emplace_back("window");
    if (pattern.sized_by & MaskPattern::docs) arguments.emplace_back("docs");
    if (pattern.ranges_of == rules::random_eviction) arguments.emplace_back("seed");
    Json row = Json().add("causal", pattern.causal).add("columns", pattern.columns);
    table.add(pattern.name, row.add("arguments", arguments));
  }
  return answer(table);
}

// The caller has checked the name and the sizes.
void flash_pattern(const char* name, int seq, int seq_k, int window, const int* docs, int count,
                   uint64_t seed, int32_t* out) {
  write_ranges(pattern_named(name), {window, {docs, docs + count}, seed}, seq, seq_k, out);
}

// The record is of a softmax if it has no K.
const char* flash_check(const Layout& layout, const Addresses& at, double effort) {
  const Record record = {layout, at};
  const Gradients g = record.gradients();
  const auto results = results_in(record);
  const Check check = at.tensors[k] ? check_outputs(record.attention(), g, results, {effort})
                                    : check_outputs(record.softmax(), {g.d_o},
                                                    std::array{results[0], results[2]}, {effort});
  Json outputs;
  for (const Comparison& c : check.outputs) {
    outputs.add(c.name, Json().add("error", c.error).add("limit", c.limit).add("where", c.where));
  }
  Json json = Json().add("failure", check.failure()).add("outputs", outputs);
  json.add("rows", std::vector{check.rows, check.all_rows});
  return answer(json.add("keys", std::vector{check.keys, check.all_keys}));
}

// Makes a trial's inputs, and says where they are. The last trial has the size that is given.
const char* flash_trial(int index, int dim, int dtype, int heads, int seq, int causal) {
  const KernelTraits kernel = {dim, Dtype(dtype)};
  const std::vector<Trial> trials = list_trials(kernel);
  const bool is_last = index == std::ssize(trials);
  Trial trial = is_last ? timed_trial(kernel, heads, seq, causal != 0) : trials.at(index);
  const int batch = is_last ? 1 : std::min(trial.heads, 3);  // several heads bring several batches
  Json json = Json().add("name", trial.name).add("is_last", is_last).add("causal", trial.causal);
  json.add("shape", std::vector{batch, trial.heads, trial.seq, dim});
  json.add("scale", formatted("%.17g", trial.scale()));
  json.add("refills", (trial.tags & Trial::refills) != 0);
  trial.heads *= batch;
  const TrialData& data = last_trial.emplace(trial);
  std::vector<intptr_t> inputs;
  for (const auto* input : {&data.q, &data.k, &data.v, &data.d_o}) {
    inputs.push_back(reinterpret_cast<intptr_t>(input->data()));
  }
  return answer(json.add("inputs", inputs));
}

// Judges the results of the trial that this thread made last, with its batches as more heads.
const char* flash_judge(const Layout& layout, const Addresses& at) {
  const Fault fault =
      last_trial ? last_trial->judge(results_in({layout, at})) : Fault{"there is no trial"};
  return answer(Json().add("what", fault.what).add("cause", fault.cause));
}
}

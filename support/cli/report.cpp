#include "support/cli/report.h"

#include "support/cli/staged.h"
#include "support/common/json.h"

namespace flash::cli {
namespace {

// One line of a table.
std::string line(const std::string& label, const Texts& cells, size_t label_width = 12,
                 size_t cell_width = 13) {
  std::string text = padded(label, label_width);
  for (const std::string& cell : cells) text += padded(cell, cell_width);
  return text.substr(0, text.find_last_not_of(' ') + 1) + "\n";
}

// Three figures, without an exponent.
std::string figure(double x) { return formatted(x < 99.95 ? "%#.3g" : "%.0f", x); }

// ---- What both forms say ----

std::vector<std::pair<std::string, int>> sizes_of(const Attention& p, Op op) {
  if (op == Op::softmax) {
    return {{"batch", p.batch}, {"heads", p.heads}, {"seq", p.seq}, {"seq_k", p.seq_k}};
  }
  return {{"batch", p.batch}, {"heads", p.heads}, {"kv_heads", p.kv_heads},
          {"seq", p.seq},     {"seq_k", p.seq_k}, {"dim", p.dim}};
}

std::string masks_of(const Attention& p, const MaskPattern& pattern) {
  Texts masks;
  if (pattern.columns > 0) masks.emplace_back(pattern.name);
  if (pattern.columns == 0 && p.causal) masks.emplace_back("causal");
  if (p.hidden.data) masks.emplace_back("bool mask");
  if (p.ranges.data && pattern.columns == 0) masks.emplace_back("ranges");
  if (p.bias.data) masks.emplace_back("bias");
  if (p.sequences > 0) masks.push_back(concat(p.sequences, " packed sequences"));
  return masks.empty() ? "full" : join(masks);
}

// The size of the seq × seq_k scores that plain attention stores.
double matrix_bytes(const Attention& p) {
  return double(p.batch) * p.heads * p.seq * p.seq_k * size_of(p.dtype);
}

bool ran(const Result& r) { return r.plan.backend != Backend::automatic; }
std::string backend_of(const Result& r) { return ran(r) ? name_of(r.plan.backend) : "none"; }
std::string reason_of(const Result& r, const Options& o) {
  if (r.plan.backend == Backend::simple && !is_gpu(Backend::simple)) {
    return "on the emulator: " + find_gpu().description;
  }
  return ran(r) ? r.plan.reason : "judging the results in " + o.check;
}
std::string device_name(const Result& r) { return device_of(r.plan.backend).description; }

const char* rate_unit(Op op) { return op == Op::attention ? "TFLOP/s" : "GB/s"; }
double rate_of(const Measurement& pass, Op op) {
  return pass.work / pass.median_ms * (op == Op::attention ? 1e-9 : 1e-6);
}
std::array<std::pair<std::string, Measurement>, 3> passes_of(const Result& r) {
  return {{{"forward", r.forward}, {"backward", r.backward}, {"copy", r.copy}}};
}

constexpr std::array<std::pair<const char*, Measurement Result::*>, 2> ladder_passes = {
    {{"forward", &Result::forward}, {"backward", &Result::backward}}};

// How many times as fast a rung's pass is as the last one timed before it. NaN if it is the first.
double gain_of(const std::vector<Rung>& ladder, const Rung& rung, Measurement Result::* pass) {
  double before_ms = NAN;
  for (const Rung* r = ladder.data(); r != &rung; r++) {
    if ((r->result.*pass).runs > 0) before_ms = (r->result.*pass).median_ms;
  }
  return before_ms / (rung.result.*pass).median_ms;
}

Texts notes_of(const Report& report, const Options& o) {
  Texts notes = report.results[0].check.notes;
  notes.insert(notes.end(), report.notes.begin(), report.notes.end());
  const bool assumed_fp32 = !o.check.empty() && !o.dtype && report.p.dtype == Dtype::fp32;
  if (assumed_fp32 && !failure_of(report).empty()) {
    notes.emplace_back("These limits are fp32's. For a 16-bit kernel, give --dtype bf16 or fp16.");
  }
  return notes;
}

struct Verdict {
  bool passed = true, sampled = false;

  void add(const Check& check) {
    passed = passed && check.passed();
    sampled = sampled || check.sampled();
  }
  std::string text() const {
    return concat(passed ? "\nPASSED" : "\nFAILED", sampled ? " (sampled)\n" : "\n");
  }
};

Verdict verdict_of(std::span<const Report> reports) {
  Verdict all;
  for (const Report& report : reports) {
    for (const Result& r : report.results) {
      all.add(r.check);
    }
    for (const Rung& rung : report.ladder) all.add(rung.result.check);
  }
  return all;
}

// ---- JSON ----

Json check_json(const Check& check, const std::string& failure) {
  Json json;
  json.add("passed", failure.empty()).add("sampled", check.sampled());
  json.add("rows", check.rows).add("keys", check.keys);
  json.add("all_rows", check.all_rows).add("all_keys", check.all_keys);
  for (const Comparison& c : check.outputs) {
    Json worst = Json().add("error", c.error).add("limit", c.limit);
    json.add(c.name, worst.add("batch", c.batch).add("head", c.head).add("row", c.row));
  }
  return failure.empty() ? json : json.add("failure", failure);
}

Json traffic_json(const Traffic& t) {
  Json json = Json().add("global_bytes_read", t.global_bytes_read);
  json.add("global_bytes_written", t.global_bytes_written);
  return json.add("shared_accesses", t.shared_accesses).add("bank_conflicts", t.bank_conflicts);
}

Json time_json(const Measurement& pass, Op op) {
  Json time = Json().add("ms", pass.median_ms).add("p99_ms", pass.p99_ms).add("runs", pass.runs);
  return time.add(op == Op::attention ? "tflops" : "gbps", rate_of(pass, op));
}

std::vector<Json> ladder_json(const std::vector<Rung>& ladder) {
  std::vector<Json> rows;
  for (const Rung& rung : ladder) {
    Json& row = rows.emplace_back().add("file", rung.file).add("idea", rung.idea);
    if (!rung.skipped.empty()) {
      row.add("skipped", rung.skipped);
      continue;
    }
    row.add("check", check_json(rung.result.check, rung.result.check.failure()));
    for (const auto& [name, member] : ladder_passes) {
      const Measurement& pass = rung.result.*member;
      const emulated::Counts& c = pass.traffic;
      if (pass.runs > 0)
        row.add(name, time_json(pass, Op::attention).add("gain", gain_of(ladder, rung, member)));
      if (c.global_bytes_written == 0) continue;
      Json counts = traffic_json(c).add("mma", c.mma).add("overlapped_mma", c.overlapped_mma);
      row.add(name, counts.add("barriers", c.barriers));
    }
  }
  return rows;
}

Json identity_json(const Attention& p, const Result& r, Op op) {
  Json json = Json().add("op", name_of(op)).add("backend", backend_of(r));
  return json.add("device", device_name(r)).add("dtype", name_of(p.dtype));
}

Json result_json(const Report& report, const Result& r, const Options& o) {
  const Attention& p = report.p;
  Json json = identity_json(p, r, o.op).add("reason", reason_of(r, o));
  for (const auto& [name, size] : sizes_of(p, o.op)) json.add(name, size);
  json.add("scale", p.scale).add("mask", masks_of(p, *o.mask)).add("visible", r.visible);
  const std::string failure =
      r.check.passed() && !report.ladder.empty() ? failure_of(report) : r.check.failure();
  json.add("check", check_json(r.check, failure)).add("notes", notes_of(report, o));
  for (const auto& [name, pass] : passes_of(r)) {
    if (pass.runs > 0) json.add(name, time_json(pass, o.op));
  }
  if (!report.ladder.empty()) json.add("ladder", ladder_json(report.ladder));
  if (r.plan.backend == Backend::emulated) {
    Json traffic = Json().add("forward", traffic_json(r.forward.traffic));
    json.add("traffic", traffic.add("backward", traffic_json(r.backward.traffic)));
  }
  Json memory =
      Json().add("bytes", int64_t(r.bytes)).add("workspace_bytes", r.plan.workspace_bytes);
  return json.add("memory", memory.add("matrix_bytes", matrix_bytes(p)));
}

std::string sweep_json(std::span<const Report> reports, const Options& o) {
  std::vector<Json> rows;
  for (const Report& report : reports) {
    for (const Result& result : report.results) rows.push_back(result_json(report, result, o));
  }
  Json json = identity_json(reports[0].p, reports[0].results.back(), o.op);
  const auto [passed, sampled] = verdict_of(reports);
  json.add("check", Json().add("passed", passed).add("sampled", sampled));
  return json.add("sweep", rows).text() + "\n";
}

// ---- Tables ----

std::string heading(const Report& report, const Options& o) {
  const Attention& p = report.p;
  Texts facts = {name_of(p.dtype)};
  for (const auto& [name, size] : sizes_of(p, o.op)) {
    const bool swept = o.sweep && (name == "seq" || (name == "seq_k" && !o.seq_k));
    if (!swept) facts.push_back(concat(name, " ", size));
  }
  facts.push_back(concat("scale ", p.scale));
  const std::string share = figure(100 * report.results[0].visible);
  return line(name_of(o.op), {join(facts)}) +
         line("mask", {concat(masks_of(p, *o.mask), ": ", share, "% of the scores are computed")});
}

std::string check_text(const Check& check) {
  Texts sample;
  if (check.rows > 0) sample.push_back(concat(check.rows, " of ", check.all_rows, " rows"));
  if (check.keys > 0) sample.push_back(concat(check.keys, " of ", check.all_keys, " keys"));
  const std::string extent = check.sampled() ? "sampled: " + join(sample) : "every element";
  std::string text = line("check", {"error", "limit", "against float64, " + extent});
  for (const Comparison& c : check.outputs) {
    const std::string verdict = (c.passed() ? "ok, worst at " : "FAILED, worst at ") + c.where;
    text += line("  " + c.name, {formatted("%.2e", c.error), formatted("%.2e", c.limit), verdict});
    if (!c.passed()) text += line("", {c.failure});
  }
  return text;
}

std::string result_text(const Attention& p, const Result& r, const Options& o) {
  std::string text = line("back end", {concat(backend_of(r), " (", reason_of(r, o), ")")});
  text += check_text(r.check);
  std::string times, traffic;
  for (const auto& [name, pass] : passes_of(r)) {
    const Traffic& t = pass.traffic;
    if (pass.runs > 0) {
      times += line("  " + name, {figure(pass.median_ms) + " ms", figure(pass.p99_ms) + " ms",
                                  figure(rate_of(pass, o.op)), concat(pass.runs)});
    }
    if (t.global_bytes_written == 0) continue;
    traffic += line("  " + name, {bytes_text(double(t.global_bytes_read)),
                                  bytes_text(double(t.global_bytes_written)),
                                  concat(t.shared_accesses), concat(t.bank_conflicts)});
  }
  if (!times.empty()) text += line("time", {"median", "99th pct", rate_unit(o.op), "runs"}) + times;
  if (!traffic.empty()) {
    text += line("traffic", {"global read", "written", "shared uses", "bank conflicts"}) + traffic;
  }
  if (!ran(r)) return text;
  const std::string plain =
      concat("; the seq x seq_k matrix alone would take ", bytes_text(matrix_bytes(p)));
  return text + line("memory", {bytes_text(r.bytes) + (o.op == Op::attention ? plain : "")});
}

// A table for each pass, with times from a GPU, or counts from the emulator.
std::string ladder_text(const std::vector<Rung>& ladder) {
  constexpr size_t file_width = 16, label_width = 49, width = 11;
  const bool counted = ladder.back().result.plan.backend == Backend::emulated;
  const Texts times = {"ms", "TFLOP/s", "gain", "check"};
  const Texts counts = {"global", "shared", "conflicts", "mma", "overlapped", "barriers", "check"};
  std::string text;
  for (const auto& [name, member] : ladder_passes) {
    std::string rows;
    for (const Rung& rung : ladder) {
      const Measurement& pass = rung.result.*member;
      if (pass.work == 0) continue;
      const emulated::Counts& c = pass.traffic;
      const double gain = gain_of(ladder, rung, member);
      Texts cells = {"-", "-", "-"};
      if (counted) {
        cells = {bytes_text(double(c.global_bytes_read + c.global_bytes_written)),
                 concat(c.shared_accesses),
                 concat(c.bank_conflicts),
                 concat(c.mma),
                 concat(c.overlapped_mma),
                 concat(c.barriers)};
      } else if (pass.runs > 0) {
        cells = {figure(pass.median_ms), figure(rate_of(pass, Op::attention)),
                 std::isnan(gain) ? "" : figure(gain) + "x"};
      }
      cells.emplace_back(rung.result.check.passed() ? "ok" : "FAILED");
      if (!rung.skipped.empty()) cells = {"skipped: " + rung.skipped};
      rows += line("  " + padded(rung.file, file_width) + rung.idea, cells, label_width, width);
    }
    if (!rows.empty())
      text += "\n" + line(concat("ladder, ", name), counted ? counts : times, label_width, width) +
              rows;
  }
  if (!counted) return text;
  return text +
         "\nThe emulator counts, at this small size: bytes of global memory, and for each warp its "
         "accesses\n"
         "to shared memory, their bank conflicts, its mma or wgmma, and those with a copy in "
         "flight.\n";
}

// One back end at one length, with both passes taken together.
Texts sweep_cells(const Report& report, Backend backend, Op op) {
  for (const Result& r : report.results) {
    if (r.plan.backend != backend) continue;
    if (!r.check.passed()) return {"FAILED", "", ""};
    if (r.forward.runs == 0) return {"ok", "", bytes_text(r.bytes)};
    const Measurement both = {.work = r.forward.work + r.backward.work,
                              .median_ms = r.forward.median_ms + r.backward.median_ms};
    return {figure(both.median_ms), figure(rate_of(both, op)), bytes_text(r.bytes)};
  }
  return {"-", "", ""};
}

}  // namespace

std::string failure_of(const Report& report) {
  for (const Result& r : report.results) {
    const std::string who = ran(r) ? backend_of(r) : "the results";
    if (!r.check.passed()) return concat(who, " failed the check: ", r.check.failure());
  }
  for (const auto& [file, idea, skipped, r] : report.ladder) {
    if (!r.check.passed())
      return concat(file, " (", idea, ") failed the check: ", r.check.failure());
  }
  return "";
}

std::string report_text(const Report& report, const Options& options) {
  if (options.json) return result_json(report, report.results[0], options).text() + "\n";
  std::string text = heading(report, options) + line("device", {device_name(report.results[0])});
  if (!options.ladder) text += "\n" + result_text(report.p, report.results[0], options);
  for (const std::string& note : notes_of(report, options)) text += line("note", {note});
  if (!report.ladder.empty()) {
    text += ladder_text(report.ladder);
  } else if (options.op == Op::attention && options.check.empty()) {
    text +=
        line("ladder", {"--ladder shows what each idea is worth, from simple.cu to the library"});
  }
  return text + verdict_of({&report, 1}).text();
}

std::string sweep_text(std::span<const Report> reports, const Options& options) {
  if (options.json) return sweep_json(reports, options);
  constexpr size_t width = 9;
  const bool with_matrix = options.op == Op::attention;
  std::string text = heading(reports.back(), options);
  Texts names, units;
  for (const Result& column : reports[0].results) {
    text += line(backend_of(column), {device_name(column)});
    names.insert(names.end(), {backend_of(column), "", ""});
    units.insert(units.end(), {"ms", rate_unit(options.op), "memory"});
  }
  names.emplace_back(with_matrix ? "plain attention's" : "");
  units.emplace_back(with_matrix ? "seq x seq_k matrix" : "");
  text += "\nForward and backward together. Each is checked against float64.\n";
  text += line("", names, width, width) + line("seq", units, width, width);
  for (const Report& report : reports) {
    Texts cells;
    for (const Result& column : reports[0].results) {
      std::ranges::copy(sweep_cells(report, column.plan.backend, options.op), back_inserter(cells));
    }
    if (with_matrix) cells.push_back(bytes_text(matrix_bytes(report.p)));
    text += line(concat(report.p.seq), cells, width, width);
  }
  return text + verdict_of(reports).text();
}

}  // namespace flash::cli

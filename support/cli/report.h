// What `flash` prints: one problem in full, a sweep over lengths, or a mask's tiles. Each comes as
// a table for people, or as JSON, whose keys docs/command-line.md lists.
#pragma once
#include "support/cli/measure.h"
#include "support/common/json.h"
#include "support/common/mask.h"

namespace flash::cli {

struct Report {
  Attention p;  // for its sizes and masks
  std::vector<Result> results;
  Texts notes;
};

inline Attention as_attention(const Attention& p) { return p; }
inline Attention as_attention(const Softmax& p) {
  Attention same = {p.batch, p.heads, p.heads, p.seq, p.seq_k};
  same.dtype = p.dtype;
  same.scale = p.scale;
  same.causal = p.causal;
  same.hidden = p.hidden;
  return same;
}

// One line of a table.
inline std::string line(const std::string& label, const Texts& cells, size_t label_width = 12,
                        size_t cell_width = 13) {
  std::string text = padded(label, label_width);
  for (const std::string& cell : cells) text += padded(cell, cell_width);
  return text.substr(0, text.find_last_not_of(' ') + 1) + "\n";
}

// Three figures, without an exponent.
inline std::string figure(double x) { return formatted(x < 99.95 ? "%#.3g" : "%.0f", x); }

// ---- What both forms say ----

inline std::vector<std::pair<std::string, int>> sizes_of(const Attention& p, Op op) {
  if (op == Op::softmax) {
    return {{"batch", p.batch}, {"heads", p.heads}, {"seq", p.seq}, {"seq_k", p.seq_k}};
  }
  return {{"batch", p.batch}, {"heads", p.heads}, {"kv_heads", p.kv_heads},
          {"seq", p.seq},     {"seq_k", p.seq_k}, {"dim", p.dim}};
}

inline std::string masks_of(const Attention& p, const MaskPattern& pattern) {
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
inline double matrix_bytes(const Attention& p) {
  return double(p.batch) * p.heads * p.seq * p.seq_k * size_of(p.dtype);
}

inline bool ran(const Result& r) { return r.plan.backend != Backend::automatic; }
inline std::string backend_of(const Result& r) { return ran(r) ? name_of(r.plan.backend) : "none"; }
inline std::string reason_of(const Result& r, const Options& o) {
  if (r.plan.backend == Backend::simple && !is_gpu(Backend::simple)) {
    return "on the emulator: " + find_gpu().description;
  }
  return ran(r) ? r.plan.reason : "judging the results in " + o.check;
}
inline std::string device_name(const Result& r) { return device_of(r.plan.backend).description; }

// The first failed check, or nothing.
inline std::string failure_of(const Report& report) {
  for (const Result& r : report.results) {
    const std::string who = ran(r) ? backend_of(r) : "the results";
    if (!r.check.passed()) return concat(who, " failed the check: ", r.check.failure());
  }
  return "";
}

inline const char* rate_unit(Op op) { return op == Op::attention ? "TFLOP/s" : "GB/s"; }
inline double rate_of(const Measurement& pass, Op op) {
  return pass.work / pass.median_ms * (op == Op::attention ? 1e-9 : 1e-6);
}
inline std::array<std::pair<std::string, Measurement>, 3> passes_of(const Result& r) {
  return {{{"forward", r.forward}, {"backward", r.backward}, {"copy", r.copy}}};
}

inline Texts notes_of(const Report& report, const Options& o) {
  Texts notes = report.results[0].check.notes;
  notes.insert(notes.end(), report.notes.begin(), report.notes.end());
  const bool assumed_fp32 = !o.check.empty() && !o.dtype && report.p.dtype == Dtype::fp32;
  if (assumed_fp32 && !failure_of(report).empty()) {
    notes.emplace_back("These limits are fp32's. For a 16-bit kernel, give --dtype bf16 or fp16.");
  }
  return notes;
}

// ---- JSON ----

inline Json check_json(const Check& check) {
  Json json;
  json.add("passed", check.passed()).add("sampled", check.sampled());
  json.add("rows", check.rows).add("keys", check.keys);
  json.add("all_rows", check.all_rows).add("all_keys", check.all_keys);
  for (const Comparison& c : check.outputs) {
    Json worst = Json().add("error", c.error).add("limit", c.limit);
    json.add(c.name, worst.add("batch", c.batch).add("head", c.head).add("row", c.row));
  }
  return check.passed() ? json : json.add("failure", check.failure());
}

inline Json traffic_json(const Traffic& t) {
  Json json = Json().add("global_bytes_read", t.global_bytes_read);
  json.add("global_bytes_written", t.global_bytes_written);
  return json.add("shared_accesses", t.shared_accesses).add("bank_conflicts", t.bank_conflicts);
}

inline Json identity_json(const Attention& p, const Result& r, Op op) {
  Json json = Json().add("op", name_of(op)).add("backend", backend_of(r));
  return json.add("device", device_name(r)).add("dtype", name_of(p.dtype));
}

inline Json result_json(const Report& report, const Result& r, const Options& o) {
  const Attention& p = report.p;
  Json json = identity_json(p, r, o.op).add("reason", reason_of(r, o));
  for (const auto& [name, size] : sizes_of(p, o.op)) json.add(name, size);
  json.add("scale", p.scale).add("mask", masks_of(p, *o.mask)).add("visible", r.visible);
  json.add("check", check_json(r.check)).add("notes", notes_of(report, o));
  for (const auto& [name, pass] : passes_of(r)) {
    if (pass.runs == 0) continue;
    Json time = Json().add("ms", pass.median_ms).add("p99_ms", pass.p99_ms).add("runs", pass.runs);
    json.add(name, time.add(o.op == Op::attention ? "tflops" : "gbps", rate_of(pass, o.op)));
  }
  if (r.plan.backend == Backend::emulated) {
    Json traffic = Json().add("forward", traffic_json(r.forward.traffic));
    json.add("traffic", traffic.add("backward", traffic_json(r.backward.traffic)));
  }
  Json memory =
      Json().add("bytes", int64_t(r.bytes)).add("workspace_bytes", r.plan.workspace_bytes);
  return json.add("memory", memory.add("matrix_bytes", matrix_bytes(p)));
}

inline std::string sweep_json(std::span<const Report> reports, const Options& o) {
  std::vector<Json> rows;
  bool passed = true;
  for (const Report& report : reports) {
    for (const Result& result : report.results) rows.push_back(result_json(report, result, o));
    passed = passed && failure_of(report).empty();
  }
  Json json = identity_json(reports[0].p, reports[0].results.back(), o.op);
  return json.add("check", Json().add("passed", passed)).add("sweep", rows).text() + "\n";
}

// ---- Tables ----

inline std::string heading(const Report& report, const Options& o) {
  const Attention& p = report.p;
  Texts facts = {name_of(p.dtype)};
  for (const auto& [name, size] : sizes_of(p, o.op)) {
    if (!o.sweep || !name.starts_with("seq")) facts.push_back(concat(name, " ", size));
  }
  facts.push_back(concat("scale ", p.scale));
  const std::string share = figure(100 * report.results[0].visible);
  return line(name_of(o.op), {join(facts)}) +
         line("mask", {concat(masks_of(p, *o.mask), ": ", share, "% of the scores are computed")});
}

inline std::string check_text(const Check& check) {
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

inline std::string result_text(const Attention& p, const Result& r, const Options& o) {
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

// One back end at one length, with both passes taken together.
inline Texts sweep_cells(const Report& report, Backend backend, Op op) {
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

inline std::string report_text(const Report& report, const Options& options) {
  if (options.json) return result_json(report, report.results[0], options).text() + "\n";
  std::string text = heading(report, options) + line("device", {device_name(report.results[0])});
  for (const Result& result : report.results) text += "\n" + result_text(report.p, result, options);
  for (const std::string& note : notes_of(report, options)) text += line("note", {note});
  return text + (failure_of(report).empty() ? "\nPASSED\n" : "\nFAILED\n");
}

inline std::string sweep_text(std::span<const Report> reports, const Options& options) {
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
  text +=
      "\nForward and backward together. Each is checked against float64, long ones by a sample.\n";
  text += line("", names, width, width) + line("seq", units, width, width);
  for (const Report& report : reports) {
    Texts cells;
    for (const Result& column : reports[0].results) {
      std::ranges::copy(sweep_cells(report, column.plan.backend, options.op), back_inserter(cells));
    }
    if (with_matrix) cells.push_back(bytes_text(matrix_bytes(report.p)));
    text += line(concat(report.p.seq), cells, width, width);
  }
  return text;
}

// ---- A mask's tiles ----

constexpr int tile = 128;

// A dense mask or bias is judged by its values: a tile is whole only if they change no score in it.
inline Visibility dense_visibility(const Attention& p, Range rows, int first_key) {
  bool all_hidden = true, all_plain = true;
  for (int i = rows.begin; i < rows.end; i++) {
    const bool skips_low = is_dense(p.bias) && sees_ordinary_key(p, 0, 0, i);
    for (int j = first_key; j < std::min(first_key + tile, p.seq_k); j++) {
      const float bias = is_dense(p.bias) ? *address<float>(p.bias, 0, 0, i, j) : 0;
      const bool hidden = is_dense(p.hidden) && *address<uint8_t>(p.hidden, 0, 0, i, j);
      all_hidden = all_hidden && (hidden || bias <= (skips_low ? hiding_bias : -INFINITY));
      all_plain = all_plain && !hidden && bias == 0;
      if (!all_hidden && !all_plain) return Visibility::partial;
    }
  }
  return all_hidden ? Visibility::hidden : Visibility::whole;
}

// The first batch and head, classified by the KeySummary that the kernels use.
inline std::string mask_text(const Attention& p, const Options& options) {
  constexpr int most_cells = 64;
  constexpr std::array symbols = {'.', '+', '#'};  // by Visibility
  const int rows = ceil_div(p.seq, tile), columns = ceil_div(p.seq_k, tile);
  if (double(rows) * columns > 0x1p36) refuse("--show-mask draws up to 2^36 tiles: lower --seq");
  show_progress("classifying the tiles");
  const int zoom = ceil_div(std::max(rows, columns), most_cells);  // tiles along a cell's side
  const bool dense = is_dense(p.bias) || is_dense(p.hidden);
  Texts picture(ceil_div(rows, zoom), std::string(ceil_div(columns, zoom), ' '));
  std::array<int64_t, 3> counts = {};
  for (int column = 0; column < columns; column++) {
    KeySummary keys;
    for (int n = 0; n < tile; n++) keys.add(hidden_rows(p, 0, 0, column * tile + n));
    for (int row = 0; row < rows; row++) {
      const Range range = {row * tile, std::min((row + 1) * tile, p.seq)};
      Visibility seen = keys.seen_from(range);
      const bool look = dense && seen != Visibility::hidden;
      if (look) seen = std::min(seen, dense_visibility(p, range, column * tile));
      counts[size_t(seen)]++;
      char& cell = picture[row / zoom][column / zoom];
      cell = cell == ' ' || cell == symbols[size_t(seen)] ? symbols[size_t(seen)] : '+';
    }
  }

  const auto [skipped, partial, whole] = counts;
  Json json = Json().add("tile", tile).add("skipped", skipped).add("partial", partial);
  if (options.json) return json.add("whole", whole).text() + "\n";
  std::string text = concat("Tiles of ", tile, " x ", tile, " for batch 0, head 0: ", p.seq,
                            " rows down, ", p.seq_k, " keys across.\n");
  if (zoom > 1) text += concat("Each character stands for ", zoom, " x ", zoom, " tiles.\n");
  for (const std::string& row : picture) text += concat("\n  ", row);
  return text +
         concat("\n\n. skipped ", skipped, "   + partial ", partial, "   # whole ", whole, "\n");
}

}  // namespace flash::cli

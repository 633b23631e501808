// What `flash` prints: one problem in full, a sweep over lengths, or a mask's tiles. Each comes as
// a table for people, or as JSON, whose keys docs/command-line.md lists.
#pragma once
#include "support/cli/ladder.h"

namespace flash::cli {

struct Report {
  Attention p;                  // for its sizes and masks
  std::vector<Result> results;  // more than one only in a sweep
  Texts notes;
  std::vector<Rung> ladder;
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

std::string report_text(const Report& report, const Options& options);
std::string sweep_text(std::span<const Report> reports, const Options& options);
std::string mask_text(const Attention& p, const Options& options);  // in show_mask.cpp
std::string failure_of(const Report& report);  // the first failed check, or nothing

}  // namespace flash::cli

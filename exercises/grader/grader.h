// One grader for each of exercises 1 to 11. It stops at the first fault.
#pragma once
#include <climits>

#include "exercises/toolbox.h"
#include "support/common/numbers.h"

namespace exercises {

struct Partial {
  std::vector<float> O;
  float lse;
};

struct Range {
  int begin, end;
};
struct Summary {
  Range from_all, from_any;
};
enum class Visibility : uint8_t { hidden, partial, whole };

void grade_safe_softmax(void (*answer)(const Tensor&, Tensor&));
void grade_online_softmax(void (*answer)(const Tensor&, Tensor&));
void grade_tiled_forward(void (*answer)(const Inputs&, Tensor&, Tensor&));
void grade_causal_tiles(void (*answer)(const Inputs&, bool, Tensor&));
void grade_backward(void (*answer)(const Inputs&, const Saved&, Gradients&));
void grade_merge(Partial (*answer)(const Partial&, const Partial&));
void grade_mask_tiles(Summary (*summarise)(const std::vector<Range>&),
                      Visibility (*classify)(Summary, Range));
void grade_warp_softmax(void (*kernel)(const float*, float*, int));
void grade_mma_fragment(void (*kernel)(const flash::bf16*, const flash::bf16*, float*, int));
void grade_bank_conflicts(void (*kernel)(const float*, float*, int, int));
void grade_find_the_race(void (*kernel)(const float*, const float*, float*, int));

}  // namespace exercises

# Edits of simple.cu. To see the result: sed -E -f exercises/solutions/16_softcap.sed simple.cu
/^constexpr int max_dim/a constexpr float cap = 2;

s|return (shape.scale \* dot.*);|return cap * tanhf(\1 / cap);|

/^struct Saved/,/^$/s|^$|\
// The derivative of a capped score s, which is 1 - tanh². A hidden score has none.\
__device__ float slope(float s) { return s == -INFINITY ? 0 : 1 - (s / cap) * (s / cap); }\
|

s|const float p = expf\((score\([^)]*\))|const float s = \1;\
    const float p = expf(s|

s|(dS.* = p) \*|\1 * slope(s) *|

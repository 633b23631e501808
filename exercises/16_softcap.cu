// Exercise 16: a variant of your own.                                 make exercise N=16
// Read first: "The backward pass" in NOTES.md, and simple.cu.
//
// Some models, such as Gemma 2, keep their scores from growing without bound by a soft cap:
//
//     S = cap × tanh(scale Q Kᵀ / cap)
//
// A small score is almost unchanged, and no score can pass ±cap. The mask, the softmax and LSE are
// as before, but of this S. Add it to simple.cu, in the forward and in the backward, with cap = 2.
// Models use about 50, but then typical scores hardly feel it, and a wrong gradient would pass.
//
// You have to derive the gradient. Chapter 4's dS is now the gradient of the capped score, and the
// chain rule has one more step to go before it reaches Q and K.

// YOUR CODE: paste simple.cu in place of the next line, and change or add about 10 lines
#include "simple.cu"
// END

// Hint: the derivative of tanh x is 1 - tanh² x, and the capped score already holds that tanh. Both
// kernels of the backward need it, but dV does not. Cap first and mask afterwards, since
// tanh(-inf) is -1. A hidden key's P is 0, but 0 × inf is NaN.

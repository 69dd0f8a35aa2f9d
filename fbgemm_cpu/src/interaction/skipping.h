// A product that skips the zeros of its left operand, of which a ReLU leaves about half.
#pragma once

#include "jagged/dense.h"

namespace fbgemm_cpu {

// c = max(floor, a * b + bias) in FP32, for a row-major c and a bias that may be null. Returns
// false, with c unfinished, if `b` is not finite: a zero then counts.
FBGEMM_PER_ISA(bool multiply_nonzeros(const View& a, const View& b, const float* bias, float floor,
                                      const View& c));

}  // namespace fbgemm_cpu

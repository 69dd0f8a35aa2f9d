// Activations on vectors. Each is within a few units in the last place, and passes a NaN on.
#pragma once

#include <cmath>

#include "simd/vector.h"

namespace fbgemm_cpu::FBGEMM_ISA::functions {

FBGEMM_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }

FBGEMM_INLINE Floats with_sign_of(Floats size, Floats x) {
  return Floats(Words(size) | (Words(x) & 0x80000000));
}

// The terms go from the highest power down.
FBGEMM_INLINE Floats polynomial(Floats x, float highest, auto... terms) {
  Floats sum = splat(highest);
  ((sum = multiply_add(sum, x, splat(terms))), ...);
  return sum;
}

// Results below 2^-125 are 0.
FBGEMM_INLINE Floats exp(Floats given) {
  Floats x = min(splat(89), max(splat(-87.2f), given));
  // Adding this rounds to an integer n, and leaves the exponent field of 2^(n-1) in the low bits.
  constexpr float kShift = 0x1.8p23f + 126;
  const Floats shifted = multiply_add(x, splat(0x1.715476p0f), splat(kShift)), n = shifted - kShift;
  x = multiply_add(n, splat(-0x1.62ep-1f), x);
  x = multiply_add(n, splat(-0x1.0bfbe8p-15f), x);
  const Floats twice = polynomial(x, 2.0f / 720, 2.0f / 120, 2.0f / 24, 2.0f / 6, 1.0f, 2.0f, 2.0f);
  return twice * Floats(Words(shifted) << 23);
}

FBGEMM_INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// Near zero, the series keeps the digits that the difference loses.
FBGEMM_INLINE Floats tanh(Floats x) {
  const Floats near = x * polynomial(x * x, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f);
  return abs(x) < 0.25f ? near : with_sign_of(1 - 2 / (exp(2 * abs(x)) + 1), x);
}

// 1 - erf(x) for x >= 0, to 1.5e-7: formula 7.1.26 of Abramowitz and Stegun.
FBGEMM_INLINE Floats erf_tail(Floats x) {
  const Floats t = 1 / multiply_add(x, splat(0.3275911f), splat(1));
  return t * exp(-x * x) *
         polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
}

FBGEMM_INLINE Floats erf(Floats x) {
  const Floats near = x * 1.1283792f * polynomial(x * x, -1.0f / 42, 1.0f / 10, -1.0f / 3, 1.0f);
  return abs(x) < 0.25f ? near : with_sign_of(1 - erf_tail(abs(x)), x);
}

FBGEMM_INLINE Floats gelu(Floats x) {
  const Floats tail = 0.5f * erf_tail(abs(x) * 0.70710678f);
  return x * (x < 0 ? tail : 1 - tail);
}

// For a positive, finite and normal x.
FBGEMM_INLINE Floats log(Floats x) {
  const Ints exponent = (Ints(x) - 0x3f3504f3) >> 23;  // leaves a factor within √2 of 1
  const Floats factor = Floats(Words(x) - (Words(exponent) << 23));
  const Floats s = (factor - 1) / (factor + 1);
  const Floats series = s * polynomial(s * s, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f);
  return multiply_add(to_floats(exponent), splat(0.69314718f), series);
}

}  // namespace fbgemm_cpu::FBGEMM_ISA::functions

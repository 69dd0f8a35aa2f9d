// Moves runs of elements between a matrix of any float type and the type of the arithmetic.
#pragma once

#include <cstring>

#include "jagged/dense.h"

namespace fbgemm_cpu {

template <class Real>
constexpr NumberType kTypeOf = sizeof(Real) == 8 ? NumberType::fp64 : NumberType::fp32;

// Calls body(Real{}) with the type in which `type` is computed.
template <class Body>
void with_arithmetic_of(NumberType type, Body body) {
  type == NumberType::fp64 ? body(double{}) : body(float{});
}

inline void copy_run(const View& from, const View& to) {
  if (from.columns == 0) return;
  if (from.type != to.type) return FBGEMM_DISPATCH(convert_floats)(from, to);
  std::memcpy(to.data, from.data, from.columns * size_of(from.type));
}

template <class Real>
void read_run(const View& from, Real* to) {
  copy_run(from, {to, kTypeOf<Real>, 1, from.columns});
}

template <class Real>
void write_run(Real* from, const View& to) {
  copy_run({from, kTypeOf<Real>, 1, to.columns}, to);
}

// The run itself if it has the type of the arithmetic, and else `spare`.
template <class Real>
Real* place_of(const View& run, Real* spare) {
  return run.type == kTypeOf<Real> ? static_cast<Real*>(run.data) : spare;
}

template <class Real>
const Real* widened_run(const View& run, Real* spare) {
  if (run.type != kTypeOf<Real>) read_run(run, spare);
  return place_of(run, spare);
}

// Completes a result that was computed at place_of(run, spare).
template <class Real>
void narrow_run(Real* spare, const View& run) {
  if (run.type != kTypeOf<Real>) write_run(spare, run);
}

}  // namespace fbgemm_cpu

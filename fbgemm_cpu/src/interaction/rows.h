// Moves runs of elements between a matrix of any float type and the type of the arithmetic.
#pragma once

#include <cstring>

#include "jagged/dense.h"
#include "runtime/row_reader.h"

namespace fbgemm_cpu {

template <class Real>
constexpr NumberType kTypeOf = sizeof(Real) == 8 ? NumberType::fp64 : NumberType::fp32;

// Calls body(Real{}) with the type in which `type` is computed.
template <class Body>
void with_arithmetic_of(NumberType type, Body body) {
  type == NumberType::fp64 ? body(double{}) : body(float{});
}

// Gives runs of a matrix's rows, each valid until the next.
class RunReader {
 public:
  explicit RunReader(const View& all)
      : type_(all.type),
        size_(size_of(all.type)),
        reader_(all.data, all.strided, all.rows, all.row_stride * size_, all.columns * size_,
                INT64_MAX) {}

  View operator()(int64_t row, int64_t column, int64_t count) {
    return {const_cast<void*>(reader_.at(row, column * size_, count * size_)), type_, 1, count};
  }

 private:
  NumberType type_;
  int64_t size_;
  RowReader reader_;
};

// Spares the usual run a call.
inline void copy_run(const View& from, const View& to) {
  if (from.type != to.type || from.strided || from.columns == 0) return copy_block(from, to);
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

// One row as an optimizer sees it: FP32 weights, their summed gradient, and state.
#pragma once

#include "embedding/step.h"
#include "simd/vector.h"

namespace fbgemm_cpu::FBGEMM_ISA {

// One vector of a row. Lanes past the row's end load as zero and are not stored.
template <class Lanes>
struct Columns {
  FBGEMM_INLINE Floats weight() const { return get(weights); }
  FBGEMM_INLINE Floats gradient() const { return get(gradients); }
  FBGEMM_INLINE void set_weight(Floats x) const { set(weights, x); }

  template <class T>
  FBGEMM_INLINE Floats get(const T* values) const {
    return load(values + column, lanes);
  }

  template <class T>
  FBGEMM_INLINE void set(T* values, Floats x) const {
    store(values + column, x, lanes);
  }

  float* weights;
  const float* gradients;
  int64_t column;
  Lanes lanes;
};

struct Row {
  // Calls body(columns) on each vector.
  template <class Body>
  FBGEMM_INLINE void each(Body&& body) const {
    for_each_vector(dim, [&]<class Lanes>(int64_t column, Lanes lanes) FBGEMM_INLINE_LAMBDA {
      body(Columns<Lanes>{weights, gradient, column, lanes});
    });
  }

  // The sum of the squares of value(columns).
  template <class Value>
  FBGEMM_INLINE float squares(Value&& value) const {
    Floats sums = {};
    each([&](auto c) FBGEMM_INLINE_LAMBDA {
      const Floats x = select(c.lanes, value(c), Floats{});
      sums = multiply_add(x, x, sums);
    });
    return sum_of(sums);
  }

  // This row's part of a state: one number, or one for each column.
  template <class T = float>
  FBGEMM_INLINE T* state(StateName name) const {
    return reinterpret_cast<T*>(state_bases[name] + number * state_strides[name]);
  }

  FBGEMM_INLINE bool has(StateName name) const { return state_strides[name] != 0; }

  int64_t dim;
  float per_column;  // 1 / dim
  float* workspace;  // room for one padded row
  uint8_t* state_bases[kStates] = {};
  int64_t state_strides[kStates] = {};

  int64_t number = 0;
  float* weights = nullptr;
  const float* gradient = nullptr;
  float gradient_squares = 0;
};

}  // namespace fbgemm_cpu::FBGEMM_ISA

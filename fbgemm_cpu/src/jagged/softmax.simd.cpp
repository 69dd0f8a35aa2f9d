#include <algorithm>
#include <cmath>
#include <utility>

#include "jagged/dense.h"
#include "simd/functions.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

constexpr int kWideVectors = 4;
// Long columns are summed in parts, which keeps the rounding error near that of a short one.
constexpr int64_t kSumRows = 256;

template <int Distance, size_t... Lane>
FBGEMM_INLINE Floats swap_lanes(Floats x, std::index_sequence<Lane...>) {
  return Floats{x[Lane ^ Distance]...};
}

// Some columns of a block. Rows narrower than a vector are read several at a time.
template <int Vectors>
struct Strip {
  int64_t rows, stride;
  int last_lanes;
  int width = kLanes;  // lanes this far apart belong to one column
  int tail = 0;        // the lanes of a last, partial row

  // Calls body(position, vector, lanes) for rows [begin, end).
  template <class Body>
  FBGEMM_INLINE void each(int64_t begin, int64_t end, Body body) const {
    if constexpr (Vectors == 1) {
      const First last(last_lanes);
      for (int64_t row = begin; row < end; ++row) body(row * stride, 0, last);
      if (end == rows && tail > 0) body(rows * stride, 0, First(tail));
    } else {
      for (int64_t row = begin; row < end; ++row) {
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v) body(row * stride + v * kLanes, v, All{});
      }
    }
  }

  // Gives each lane the result of `op` over the lanes of its column.
  template <int Distance = kLanes / 2, class Op>
  FBGEMM_INLINE Floats fold(Floats x, Op op) const {
    if constexpr (Vectors == 1 && Distance > 0) {
      if (Distance < width) return x;
      return fold<Distance / 2>(op(x, swap_lanes<Distance>(x, std::make_index_sequence<kLanes>())),
                                op);
    }
    return x;
  }

  // Adds each column's term(position, vector, lanes) to `totals`.
  template <class Term>
  FBGEMM_INLINE void sum(Floats (&totals)[Vectors], Term term) const {
    int64_t row = 0;
    do {
      Floats parts[Vectors] = {};
      each(row, std::min(rows, row + kSumRows),
           [&](int64_t at, int v, auto lanes)
               FBGEMM_INLINE_LAMBDA { parts[v] += select(lanes, term(at, v, lanes), Floats{}); });
      for (int v = 0; v < Vectors; ++v) totals[v] += parts[v];
    } while ((row += kSumRows) < rows);
    for (Floats& total : totals) total = fold(total, [](Floats a, Floats b) { return a + b; });
  }
};

// A block of less than a vector stays in a register: a masked load would wait for the last store.
FBGEMM_INLINE void forward_in_register(const Strip<1>& strip, const float* in, float* out) {
  const First lanes(strip.tail);
  const Floats x = select(lanes, load(in, lanes), splat(-INFINITY));
  const Floats top = strip.fold(x, [](Floats a, Floats b) { return max(a, b); });
  const Floats power = select(lanes, functions::exp(x - top), Floats{});
  store(out, power * (1 / strip.fold(power, [](Floats a, Floats b) { return a + b; })), lanes);
}

template <int Vectors>
void forward(const Strip<Vectors> strip, const float* in, float* out) {
  if constexpr (Vectors == 1) {
    if (strip.rows == 0 && strip.tail > 0) return forward_in_register(strip, in, out);
  }
  Floats tops[Vectors], sums[Vectors] = {};
  for (Floats& top : tops) top = splat(-INFINITY);
  // A NaN may escape the maximum, but reaches every result through the sum.
  strip.each(0, strip.rows, [&](int64_t at, int v, auto lanes) FBGEMM_INLINE_LAMBDA {
    tops[v] = max(select(lanes, load(in + at, lanes), splat(-INFINITY)), tops[v]);
  });
  for (Floats& top : tops) top = strip.fold(top, [](Floats a, Floats b) { return max(a, b); });
  strip.sum(sums, [&](int64_t at, int v, auto lanes) FBGEMM_INLINE_LAMBDA {
    const Floats power = functions::exp(load(in + at, lanes) - tops[v]);
    store(out + at, power, lanes);
    return power;
  });
  for (Floats& sum : sums) sum = 1 / sum;
  strip.each(0, strip.rows, [&](int64_t at, int v, auto lanes) FBGEMM_INLINE_LAMBDA {
    store(out + at, load(out + at, lanes) * sums[v], lanes);
  });
}

template <int Vectors>
void backward(const Strip<Vectors> strip, const float* in, const float* weights, float* out) {
  Floats means[Vectors] = {};
  strip.sum(means, [&](int64_t at, int, auto lanes) FBGEMM_INLINE_LAMBDA {
    return load(in + at, lanes) * load(weights + at, lanes);
  });
  strip.each(0, strip.rows, [&](int64_t at, int v, auto lanes) FBGEMM_INLINE_LAMBDA {
    store(out + at, (load(in + at, lanes) - means[v]) * load(weights + at, lanes), lanes);
  });
}

// Calls body(strip, first_column) for strips that cover the block.
template <class Body>
FBGEMM_INLINE void for_each_strip(const View& block, Body body) {
  const int64_t rows = block.rows, columns = block.columns, stride = block.row_stride;
  if (columns < kLanes && std::has_single_bit(uint64_t(columns)) && stride == columns) {
    const int64_t size = rows * columns;
    return body(Strip<1>{size / kLanes, kLanes, kLanes, int(columns), int(size % kLanes)}, 0);
  }
  int64_t column = 0;
  for (; column + kWideVectors * kLanes <= columns; column += kWideVectors * kLanes) {
    body(Strip<kWideVectors>{rows, stride, kLanes}, column);
  }
  for (; column < columns; column += kLanes) {
    body(Strip<1>{rows, stride, int(std::min<int64_t>(kLanes, columns - column))}, column);
  }
}

}  // namespace

void softmax_floats(const View& values, float* output) {
  for_each_strip(values, [&](auto strip, int64_t column) {
    forward(strip, static_cast<const float*>(values.data) + column, output + column);
  });
}

void softmax_floats_backward(const View& grad_output, const float* output, float* grad) {
  for_each_strip(grad_output, [&](auto strip, int64_t column) {
    backward(strip, static_cast<const float*>(grad_output.data) + column, output + column,
             grad + column);
  });
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

// The steps of a plan. Each item of a request has a row of floats and a row of integers, and a step
// reads and writes places in those rows. A negative place p is the constant at ~p.
//
// Kinds and operations are stored as their numbers, which fbgemm_gpu/deploy/_plan/steps.py repeats.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/dispatch.h"

namespace fbgemm_cpu::serve {

// A vector is `length` floats from a place on. Results lie end to end from `out`.
enum class Kind : int64_t {
  load,         // input `op`, which is [length, items, width / length]
  store,        // to output `op`: runs that start at `a`, and have the lengths `b`
  copy,         // the same, to `out`
  map,          // Map `op` on the vectors a[i], b[i], c[i]. `depth` marks lists of scalars, in bits
  reduce,       // Map `op` over the elements of each vector a[i]
  fold,         // Map `op` over each `depth` vectors of `a`
  mix,          // the sum of each `depth` vectors of `a`, times the scalars `b`
  dots,         // of the vectors a[i] and b[i]
  softmax,      // of each vector a[i]
  normalize,    // each vector a[i], to a mean of 0 and a variance of 1; b[0] is epsilon
  linear,       // layer `op`, on `length` inputs that start at a[0] and are `depth` apart
  lookup,       // `length` lookups, from number `op` on
  integer,      // Arithmetic `op` on the integers a[i], b[i], c[i]
  to_floats,    // of the integers a[i]
  to_integers,  // of the floats a[i], toward zero
  ids,          // the item's share, `length`, of the ids of feature `depth` of the bags `op`
  order,        // of each vector a[i] the `depth` largest, then their positions. NaN is largest
  pick,         // from each `length` places of `a`, the one that the integer b[i] names. `op` is 1
                // if they hold integers
  end,
};

// Comparisons give 0 or 1.
enum class Map : int64_t {
  add,
  multiply,
  minimum,
  maximum,  // the last that can reduce or fold
  subtract,
  divide,
  power,
  fmod,
  less,
  less_equal,
  equal,
  multiply_add,  // the first with three operands
  select,
  relu,  // the first with one
  sigmoid,
  tanh,
  gelu,
  erf,
  exp,
  expm1,
  log,
  log1p,
  sqrt,
  abs,
  floor,
  round,
  sin,
  cos,
  end,
};

constexpr int operands_of(Map op) { return op >= Map::relu ? 1 : op >= Map::multiply_add ? 3 : 2; }

// As in PyTorch, sums and products wrap, and quotients round down.
enum class Arithmetic : int64_t {
  add,
  subtract,
  multiply,
  quotient,
  remainder,
  minimum,
  maximum,
  less,
  less_equal,
  equal,
  bitwise_and,
  bitwise_xor,
  select,
  to_int32,
  end,
};

using Places = std::span<const int64_t>;

struct Step {
  Kind kind;
  int64_t op, out, length, depth;
  Places a, b, c;
  // Not stored. If a mix's groups come in runs that have the same vectors, and each group's scalars
  // lie end to end in the row: the groups in a run, if there are enough. Else 0.
  int64_t sharing = 0;
  static constexpr int kFewestSharing = 4;
};

// Some items of a request.
struct Rows {
  const float& value(int64_t item, int64_t place) const {
    return place < 0 ? constants[~place] : floats[item * float_stride + place];
  }

  const int64_t& integer(int64_t item, int64_t place) const {
    return place < 0 ? integer_constants[~place] : integers[item * integer_stride + place];
  }

  float* floats;
  int64_t* integers;
  int64_t float_stride, integer_stride;
  int64_t first, count;  // within the request
  const float* constants;
  const int64_t* integer_constants;
};

}  // namespace fbgemm_cpu::serve

namespace fbgemm_cpu {

// Runs a step whose kind is from `copy` to `normalize`.
FBGEMM_PER_ISA(void run_vector_step(const serve::Step& step, const serve::Rows& rows));

FBGEMM_PER_ISA(void multiply_vectors(const float* a, const float* b, int64_t length, float* out));

}  // namespace fbgemm_cpu

/// \file
/// The layers in which a recommendation model's features meet, with their gradients.
///
/// Every View has a row for each sample. Their types may be any mix of FP32, FP16
/// and BF16, which is computed in FP32, or all FP64. No result depends on the number of threads.
#pragma once

#include "fbgemm_cpu/jagged_math.h"

namespace fbgemm_cpu {

/// A sample's V vectors: the dense one, if there is one, and then the features.
struct Vectors {
  View dense;     ///< [B, dim], or [B, 0] for none.
  View features;  ///< [B, F · dim].
  int64_t count;  ///< V.
  int64_t dim;    ///< The length of each vector.
};

/// Writes each sample's dense vector, and then the dot products that `pairs` lists: i · V + j for
/// vectors i and j. Throws Error for a pair that is out of range.
void dot_interaction(const Vectors& vectors, Integers pairs, View output);

/// The gradients of dot_interaction()'s vectors, from that of its output.
void dot_interaction_backward(View grad_output, const Vectors& vectors, Integers pairs,
                              const Vectors& grads);

/// `c = a * b + bias`, and then a ReLU if asked, by skipping the zeros of `a`. `a` and `b` may be
/// column-major, and `bias` null. Returns false, and leaves `c` to a dense product, unless all are
/// FP32, neither is `strided`, the zeros are many, and `b` is wide and finite.
bool skipping_product(View a, View b, const float* bias, bool relu, View c);

/// A cross layer after its products: `output = first * (mixed + bias) + previous`. `bias` has one
/// row. It and `previous` may have none, and then count as zeros.
void cross(View first, View mixed, View bias, View previous, View output);

/// The gradients of cross()'s first three arguments. That of `previous` is `grad_output` itself.
void cross_backward(View grad_output, View first, View mixed, View bias, View grad_first,
                    View grad_mixed, View grad_bias);

}  // namespace fbgemm_cpu

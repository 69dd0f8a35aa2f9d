/// \file
/// Attention within the sequences of a jagged batch, in memory linear in their lengths.
///
/// The matrices of one call have one floating-point type, and shapes that agree. Rows that no
/// sequence covers are 0. No result depends on the number of threads.
#pragma once

#include "fbgemm_cpu/jagged_math.h"

namespace fbgemm_cpu {

/// A row-major matrix for each head, or where Attention::pools says so for each sequence.
struct PerHead {
  View first;      ///< That of the first head.
  int64_t stride;  ///< The elements from one head's to the next.
};

/// The inputs of attention, or their gradients.
struct AttentionOperands {
  PerHead queries;  ///< [N, D]
  PerHead keys;     ///< [N, D]
  PerHead values;   ///< [N, E]
};

/// What is added to the scores, or its gradient: a contiguous row for each head, or no columns.
/// It is FP64 if the operands are, and else FP32.
struct AttentionBias {
  View by_position;  ///< 2R + 1 columns. Query i and key j get column R + clamp(j - i, -R, R).
  View by_time;      ///< A pair gets the column that counts the boundaries up to its time apart.
  /// Where attention pools: [N, T] for each sequence, in the operands' type or the others'. Keys
  /// from N on get no bias.
  PerHead by_pair = {};
};

/// Which keys a query sees.
enum class AttentionMask : int64_t {
  none,
  causal,      ///< Its own and the earlier ones.
  later_only,  ///< Its own and the later ones, but the softmax runs over all.
};

/// factor * activation(scale * queries * keys' + bias) * values, in each head and sequence.
struct Attention {
  int64_t heads;                   ///< The number of heads.
  NamedIntegers offsets;           ///< Bounds the sequences.
  int64_t limit;                   ///< Cuts the sequences.
  AttentionMask mask;              ///< Which keys a query sees.
  bool is_silu;                    ///< Whether the activation is SiLU, or softmax.
  double scale;                    ///< Multiplies the products.
  double factor;                   ///< Multiplies the weights.
  AttentionBias bias;              ///< Is added to the scaled products.
  const int64_t* query_times;      ///< With a bias by time, one for each row.
  const int64_t* key_times;        ///< Likewise.
  const int64_t* time_boundaries;  ///< Ascending, and one fewer than that bias has columns.
  /// Whether each sequence has T queries and results of its own, whatever its length. There is
  /// then one head, no mask, and only the bias by pair.
  bool pools = false;
};

/// Writes the result, [N, E] for each head.
void attend(const Attention& attention, const AttentionOperands& inputs, PerHead output);

/// The gradients of attend(), from that of its output.
void attend_backward(const Attention& attention, const AttentionOperands& inputs,
                     PerHead grad_output, const AttentionOperands& grads, AttentionBias bias_grads);

}  // namespace fbgemm_cpu

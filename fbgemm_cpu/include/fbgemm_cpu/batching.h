/// \file
/// Assembles batches: from requests, from tables' separate inputs, and with padding.
///
/// Every function checks the lengths and offsets that it reads, and throws Error.
#pragma once

#include <span>

#include "fbgemm_cpu/jagged.h"

namespace fbgemm_cpu {

/// Requests that each hold some candidates. The input has a segment for each request, feature and
/// candidate, in that order; the output has one for each feature and then each of its `columns`.
struct RequestLayout {
  Integers batch_offsets;  ///< Each request's first candidate, followed by their total.
  int64_t columns;         ///< The candidates, and empty segments to pad them.
  bool broadcast;          ///< Whether a request's candidates share one input segment per feature.

  /// The input segments per feature. Throws Error unless the fields agree.
  int64_t checked_inputs() const;
};

/// Reorders segments of one item each. Padding is zero.
void reorder_items(RequestLayout layout, Items input, const Allocate<>& output);

/// Reorders segments that offsets mark out. `inputs` is one array, or one for each request.
/// One array that is not broadcast may be `strided`.
void reorder_segments(RequestLayout layout, Integers input_offsets, Integers output_offsets,
                      std::span<const Items> inputs, const Allocate<>& output,
                      const StridedArray* strided = nullptr);

/// Writes segments as the rows of a [lengths.size, width] array of items, cutting long ones.
/// The others are padded with `padding`, which repeats every 8 bytes. `present`, if not null, gets
/// a flag for each item.
void pack_segments(Integers lengths, SpacedItems values, int64_t width, uint64_t padding,
                   void* packed, bool* present);

/// The inverse of pack_segments(), writing `size` items. Those that `packed` lacks are zero.
/// A `segment_stride` is the bytes from one of its rows to the next, if they lie apart.
void unpack_segments(Integers lengths, SpacedItems packed, int64_t width, int64_t size,
                     void* values, std::optional<int64_t> segment_stride = {});

/// One table's share of a lookup.
struct TableInput {
  Integers indices;      ///< Each must fit in int32.
  Integers bags;         ///< Offsets or lengths, as the function says.
  const float* weights;  ///< One for each index, or null for weights of 1.
  int64_t columns;       ///< How many bags the result has for this table: its own, and empty ones.
  bool has_last_offset;  ///< Whether the offsets end with the end of the last bag.
};

/// Where the combined input goes.
struct CombinedInput {
  int32_t* indices;  ///< As many as the tables have in all.
  int32_t* bags;     ///< The sum of the tables' columns, and one more for offsets.
  float* weights;    ///< As many as indices, or null.
};

/// Concatenates inputs whose bags are offsets. A table's last bag takes all its remaining indices;
/// with `trim`, those past its last offset go after all bags instead, with weights of 1.
void combine_with_offsets(std::span<const TableInput> tables, bool trim, CombinedInput output);

/// Concatenates inputs whose bags are lengths.
void combine_with_lengths(std::span<const TableInput> tables, CombinedInput output);

}  // namespace fbgemm_cpu

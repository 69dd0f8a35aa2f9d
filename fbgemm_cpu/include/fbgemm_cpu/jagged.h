/// \file
/// Padding, selecting and slicing jagged arrays, whose items may be of any size.
///
/// Every function checks the lengths, offsets and indices that it reads, and throws Error.
/// Outputs must not overlap inputs. An output of lengths has the type of the input's.
#pragma once

#include <optional>
#include <span>

#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/sparse.h"

namespace fbgemm_cpu {

/// Integers, and what errors call them.
struct NamedIntegers : Integers {
  const char* name = "";  ///< The name of the argument.
};

/// The number of segments that `offsets` bound. No offsets at all bound none.
inline int64_t segment_count(Integers offsets) { return offsets.size > 0 ? offsets.size - 1 : 0; }

/// Throws Error unless the size called `what` equals the one called `of`.
inline void require_size(int64_t actual, const char* what, int64_t expected, const char* of) {
  require(actual == expected, what, " is ", actual, ", but must equal ", of, ", ", expected);
}

/// Throws Error if the argument called `name` is negative.
inline void require_not_negative(int64_t value, const char* name) {
  require(value >= 0, name, " is ", value, ", but must not be negative");
}

/// Items that may lie apart.
struct SpacedItems : Items {
  /// Those of a contiguous array.
  SpacedItems(const Items& items = {}) : Items(items) {}

  int64_t stride = item_bytes;         ///< The bytes from one item to the next.
  int64_t extent = size * item_bytes;  ///< The bytes that may be read.

  /// Whether consecutive items are one block.
  bool are_joined() const { return stride == item_bytes && !strided; }
};

/// How a jagged array lies in a padded one, of shape [B, max_lengths...].
struct JaggedShape {
  std::span<const Integers> offsets;     ///< One array per jagged dimension, the outermost first.
  std::span<const int64_t> max_lengths;  ///< One size per jagged dimension.
  const char* name;                      ///< What errors call the offsets.
  /// Of a padded input, the bytes that a step in each of these dimensions but the last moves on.
  /// Empty if it is contiguous.
  std::span<const int64_t> strides = {};
};

/// Is called, from any thread, on short ranges of output items while they are still in the cache.
using Finish = std::function<void(int64_t begin, int64_t end)>;

/// Copies the items that have a place in `padded`. The rest of it repeats the bytes of `padding`,
/// whose period must divide the size of an item.
void jagged_to_padded(SpacedItems values, JaggedShape shape, uint64_t padding, void* padded);

/// The same for one jagged dimension that is given by its lengths.
void jagged_to_padded(SpacedItems values, Integers lengths, int64_t max_length, uint64_t padding,
                      void* padded);

/// The reverse, into `size` items or else as many as the offsets cover. Items without a place are
/// 0.
void padded_to_jagged(SpacedItems padded, JaggedShape shape, std::optional<int64_t> size,
                      const Allocate<>& values, const Finish& finish = {});

/// Concatenates lengths[i] items from starts[i], for each i.
void gather_ranges(SpacedItems values, Integers starts, Integers lengths,
                   const Allocate<>& gathered);

/// Concatenates the segments that `indices` name.
void select_segments(SpacedItems values, Integers lengths, Integers indices, void* selected_lengths,
                     const Allocate<>& selected);

/// The same, given where segments end in the input and in the output, where they may be shorter.
/// It reads the ends of the selected segments only.
void select_segments_by_ends(SpacedItems values, Integers indices, Integers input_ends,
                             Integers output_ends, const Allocate<>& selected);

/// The number of keys that share `bags` bags, `batch_size` to each.
int64_t key_count(int64_t bags, int64_t batch_size);

/// Where select_from_keys() writes.
struct SelectedBags {
  void* values;   ///< As many items as the selected lengths add up to.
  void* weights;  ///< Likewise; unused without weights.
};

/// Concatenates, key after key, the bags that `indices` name in each key's batch.
/// `values` and `weights` may be strided.
void select_from_keys(Items values, Items weights, Integers lengths, Integers offsets,
                      Integers indices, int64_t batch_size, void* selected_lengths,
                      const Allocate<SelectedBags>& selected);

/// Segments, and a position in each.
struct Slices {
  NamedIntegers lengths;                ///< The length of each segment.
  std::optional<NamedIntegers> starts;  ///< From 0 to that length; 0 if absent.
};

/// Concatenates up to `limit` items of each segment. `kept_lengths` may be null.
void slice_segments(SpacedItems values, Slices slices, int64_t limit, void* kept_lengths,
                    const Allocate<>& kept);

/// Copies up to `limit` items from each source slice to its target among `size` items of zeros.
void move_slices(SpacedItems values, Slices sources, Slices targets, int64_t limit, int64_t size,
                 void* output);

/// Keeps the items, of 1, 2, 4, 8 or 16 bytes, whose byte of `mask` is not 0.
void select_masked(Items values, Integers lengths, std::span<const uint8_t> mask,
                   void* kept_lengths, const Allocate<>& kept);

}  // namespace fbgemm_cpu

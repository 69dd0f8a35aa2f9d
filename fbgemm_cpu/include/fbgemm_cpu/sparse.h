/// \file
/// Prefix sums, ranges and permutations of data that is cut into segments.
///
/// Every function checks the lengths, offsets and permutations that it reads, and throws Error.
/// Outputs must not overlap inputs.
#pragma once

#include <cstdint>
#include <functional>

#include "fbgemm_cpu/strided.h"
#include "fbgemm_cpu/types.h"

namespace fbgemm_cpu {

/// A read-only array of items of any one size. It is contiguous, unless a function says otherwise.
struct Items {
  const void* data = nullptr;             ///< The first item.
  int64_t size = 0;                       ///< The number of items.
  int64_t item_bytes = 0;                 ///< The size of one item; 0 for an array that is absent.
  const StridedArray* strided = nullptr;  ///< Set for items that must be gathered.
};

/// Supplies an output whose size depends on the data. It is called once, with that size.
template <class Pointers = void*>
using Allocate = std::function<Pointers(int64_t size)>;

/// Which prefix sums of `n` values to write.
enum class Scan {
  exclusive,  ///< `n` sums, from 0 to the last but one.
  inclusive,  ///< `n` sums, from the first value to the total.
  complete,   ///< `n + 1` sums, from 0 to the total.
};

/// The prefix sums of each of `rows` equal parts of `values`, in their type, which must hold them.
void prefix_sums(Integers values, int64_t rows, Scan scan, void* sums);

/// The same for `float` or `double`, accumulated in `double`.
template <class Float>
void prefix_sums(const Float* values, int64_t rows, int64_t columns, Scan scan, Float* sums);

/// Writes each element's place in its segment, in the type of `offsets`. They hold the start of
/// each segment, the first being 0; the last segment ends at `size`.
void positions_from_offsets(Integers offsets, int64_t size, const Allocate<>& positions);

/// The same for segments that are given by their lengths, which errors call `name`.
void positions_from_lengths(Integers lengths, const char* name, const Allocate<>& positions);

/// Writes `size` flags: sources[i] true ones and targets[i] false ones for each i, then false ones.
void mark_sources(Integers sources, Integers targets, int64_t size, bool* mask);

/// Writes the inverse of a permutation, in its type.
void invert_permutation(Integers permutation, void* inverse);

/// Turns a permutation of segments into one of their elements, in the type of `permutation`.
/// Each array of offsets has one entry more than there are segments.
void expand_permutation(Integers permutation, Integers input_offsets, Integers output_offsets,
                        const Allocate<>& expanded);

/// Where permute_segments() writes.
struct PermutedSegments {
  void* lengths;  ///< [permutation.size, columns], in the type of the input's.
  void* values;   ///< As many items as the lengths add up to.
  void* weights;  ///< Likewise; unused without weights.
};

/// Gathers rows of a [rows, columns] matrix of lengths, and the values and weights that they cover.
/// `permutation` may repeat rows and leave some out.
/// `values` and `weights` may be strided.
void permute_segments(Integers permutation, Integers lengths, int64_t rows, Items values,
                      Items weights, const Allocate<PermutedSegments>& outputs);

/// Sums values[offsets[i] * scale, offsets[i + 1] * scale) for each i. `T` is `int32_t`, `int64_t`,
/// `float` or `double`. Integers wrap around; the others are accumulated in `double`.
template <class T>
void sum_segments(Integers offsets, int64_t scale, const T* values, int64_t size, T* sums);

}  // namespace fbgemm_cpu

/// \file
/// Lets a kernel for contiguous rows read an array of any strides, with no copy of the whole.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace fbgemm_cpu {

/// An array of any number of dimensions.
struct StridedArray {
  const void* data;                  ///< The first element.
  int64_t element_bytes;             ///< 1, 2, 4 or 8.
  std::span<const int64_t> sizes;    ///< None is 0.
  std::span<const int64_t> strides;  ///< In elements.
};

/// Takes `count` contiguous rows, from row `first` on.
using BlockOfRows = std::function<void(const void* rows, int64_t first, int64_t count)>;

/// Gathers rows of `row_size` elements into blocks that fit the cache, and calls `body` on each: on
/// the first from this thread, and then from any. A block has one row only if the array has.
void for_each_block(const StridedArray& array, int64_t row_size, const BlockOfRows& body);

}  // namespace fbgemm_cpu

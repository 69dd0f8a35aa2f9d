/// \file
/// Lets kernels for contiguous rows read an array of any strides, with no copy of the whole.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

namespace fbgemm_cpu {

/// An array of any strides and any number of dimensions.
///
/// An input that names one as its `strided` has the addresses that it would have if the array were
/// contiguous. Kernels cut it up by those as usual, and gather() each part before they read it.
class StridedArray {
 public:
  /// Elements have 1, 2, 4, 8 or 16 bytes, and `strides` count elements. No size is 0.
  StridedArray(const void* data, int64_t element_bytes, std::span<const int64_t> sizes,
               std::span<const int64_t> strides);

  /// The elements from one row of `width` to the next, if the rows are dense and evenly spaced.
  std::optional<int64_t> row_stride(int64_t width) const;

  /// How many rows of that size to gather at a time.
  int64_t rows_in_a_block(int64_t row_bytes) const;

  /// Copies `bytes` from each of `rows` addresses, which are `stride` bytes apart from `first` on.
  void gather(const void* first, int64_t rows, int64_t stride, int64_t bytes, void* to,
              int64_t to_stride) const;

  /// Copies all elements, on all threads.
  void pack(void* to) const;

  /// Takes `count` contiguous rows, from row `first` on.
  using BlockOfRows = std::function<void(const void* rows, int64_t first, int64_t count)>;

  /// Gathers rows of `width` elements into blocks that fit the cache, and calls `body` on each: on
  /// the first from this thread, and then from any. A block has one row only if the array has.
  void for_each_block(int64_t width, const BlockOfRows& body) const;

 private:
  struct Dimension {
    int64_t size, stride;
    int64_t span;  // the elements of this dimension and those inside it
  };

  const char* address_of(int64_t element) const;

  const char* data_;
  int64_t element_bytes_;
  std::vector<Dimension> dims_;  // from the innermost on, and joined where the strides allow
};

}  // namespace fbgemm_cpu

#include "fbgemm_cpu/strided.h"

#include <bit>
#include <cstring>

#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

constexpr int64_t kGatheredBytes = 16 << 10, kRowsAhead = 8, kBytesAhead = 1024;

template <int Bytes>
void gather_elements(const char* from, int64_t stride, int64_t count, char* to) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * Bytes, from + i * stride, Bytes);
}

// Copies `count` elements, from number `first` on, of a slice that has `size` of them.
void gather_slice(const StridedArray& array, size_t dim, const char* from, int64_t size,
                  int64_t first, int64_t count, char* to) {
  constexpr decltype(&gather_elements<1>) kBySize[] = {gather_elements<1>, gather_elements<2>,
                                                       gather_elements<4>, gather_elements<8>};
  const int64_t bytes = array.element_bytes, stride = array.strides[dim] * bytes;
  const int64_t inner = size / array.sizes[dim];
  if (inner == 1) {
    return kBySize[std::bit_width(uint64_t(bytes)) - 1](from + first * stride, stride, count, to);
  }
  const bool has_dense_rows = array.sizes[dim + 1] == inner && array.strides[dim + 1] == 1;
  from += first / inner * stride;
  for (first %= inner; count > 0; first = 0, from += stride) {
    const int64_t part = std::min(count, inner - first);
    if (has_dense_rows) {
      for (int64_t at = 0; at < std::min(inner * bytes, kBytesAhead); at += 64) {
        __builtin_prefetch(reinterpret_cast<char*>(uintptr_t(from) + kRowsAhead * stride + at));
      }
      std::memcpy(to, from + first * bytes, part * bytes);
    } else {
      gather_slice(array, dim + 1, from, inner, first, part, to);
    }
    to += part * bytes, count -= part;
  }
}

}  // namespace

void for_each_block(const StridedArray& array, int64_t row_size, const BlockOfRows& body) {
  int64_t size = 1;
  for (const int64_t length : array.sizes) size *= length;
  const int64_t rows = size / row_size, row_bytes = row_size * array.element_bytes;
  const int64_t step = std::max<int64_t>(kGatheredBytes / row_bytes, 2);
  const int64_t blocks = std::max<int64_t>(rows / step, 1);
  const auto run = [&](int64_t begin, int64_t end) {
    const Scratch<char> block(std::min(2 * step, rows) * row_bytes);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i * step, count = i + 1 < blocks ? step : rows - first;
      gather_slice(array, 0, static_cast<const char*>(array.data), size, first * row_size,
                   count * row_size, block.data());
      body(block.data(), first, count);
    }
  };
  run(0, 1);
  parallel_ranges(blocks - 1, step * row_bytes,
                  [&](int64_t begin, int64_t end) { run(begin + 1, end + 1); });
}

}  // namespace fbgemm_cpu

#include "fbgemm_cpu/strided.h"

#include <array>
#include <bit>
#include <cstring>

#include "runtime/parallel.h"
#include "runtime/row_reader.h"

namespace fbgemm_cpu {
namespace {

constexpr int64_t kGatheredBytes = 16 << 10, kRowsAhead = 8, kBytesAhead = 1024;
// Columns that lie a power of two apart share one set of the cache, which holds this many lines.
constexpr int64_t kStrip = 8;
// The rows of a transpose that share a line of the cache.
constexpr int64_t kTall = 16;

// Inlined, or GCC finds it free of effects and drops the call.
[[gnu::always_inline]] inline void fetch_ahead(const char* first, int64_t offset, int64_t bytes) {
  for (int64_t at = 0; at < std::min(bytes, kBytesAhead); at += 64) {
    __builtin_prefetch(reinterpret_cast<char*>(uintptr_t(first) + offset + at));
  }
}

inline void copy_row(char* to, const char* from, int64_t bytes) {
  constexpr int64_t kChunk = 32, kShort = 256;  // a call costs a short row more than the copy
  if (bytes < kChunk || bytes > kShort) return void(std::memcpy(to, from, bytes));
  for (int64_t at = 0; at < bytes - kChunk; at += kChunk) {
    std::memcpy(to + at, from + at, kChunk);
    asm("" : "+r"(at));  // keeps the loop from becoming such a call
  }
  std::memcpy(to + bytes - kChunk, from + bytes - kChunk, kChunk);
}

// The source's rows are `down` bytes apart, and its columns `across`.
template <int Size>
void copy_elements(const char* from, int64_t rows, int64_t down, int64_t columns, int64_t across,
                   char* __restrict to, int64_t to_stride) {
  if (to_stride == columns * Size && (columns == 1 || down == columns * across)) {
    across = columns == 1 ? down : across, columns *= rows, rows = 1;
  }
  int64_t done = 0;
  for (; rows > 1 && down < across && done + kStrip <= columns; done += kStrip) {
    for (int i = 0; i < kStrip; ++i)
      fetch_ahead(from, (done + 2 * kStrip + i) * across, rows * down);
    for (int64_t row = 0; row < rows; ++row) {
      const char* in = from + row * down + done * across;
      char* out = to + row * to_stride + done * Size;
      for (int i = 0; i < kStrip; ++i) std::memcpy(out + i * Size, in + i * across, Size);
    }
  }
  for (; rows > 0 && done < columns; --rows, from += down, to += to_stride) {
    if (across == 0) {
      std::array<char, Size> value;
      std::memcpy(&value, from, Size);
      for (int64_t i = 0; i < columns; ++i) std::memcpy(to + i * Size, &value, Size);
    } else if (across == Size && done == 0 && columns > 4) {
      if (rows > 1) fetch_ahead(from, kRowsAhead * down, columns * Size);
      copy_row(to, from, columns * Size);
    } else {
      for (int64_t i = done; i < columns; ++i) std::memcpy(to + i * Size, from + i * across, Size);
    }
  }
}

}  // namespace

StridedArray::StridedArray(const void* data, int64_t element_bytes, std::span<const int64_t> sizes,
                           std::span<const int64_t> strides)
    : data_(static_cast<const char*>(data)), element_bytes_(element_bytes), dims_{{1, 1, 1}} {
  for (size_t i = sizes.size(); i-- > 0;) {
    Dimension& last = dims_.back();
    if (last.size == 1) last.stride = strides[i];
    if (sizes[i] == 1 || strides[i] == last.size * last.stride) {
      last.size *= sizes[i], last.span *= sizes[i];
    } else {
      dims_.push_back({sizes[i], strides[i], sizes[i] * last.span});
    }
  }
}

std::optional<int64_t> StridedArray::row_stride(int64_t width) const {
  if (dims_.size() == 1 && width == 1) return dims_[0].stride;
  if (dims_.size() == 2 && dims_[0].size == width && dims_[0].stride == 1) return dims_[1].stride;
  return {};
}

int64_t StridedArray::rows_in_a_block(int64_t row_bytes) const {
  const bool is_transposed = dims_.size() > 1 && dims_[1].stride < dims_[0].stride;
  return std::max<int64_t>(kGatheredBytes / std::max<int64_t>(row_bytes, 1),
                           is_transposed ? kTall : 2);
}

const char* StridedArray::address_of(int64_t element) const {
  int64_t offset = 0;
  for (size_t i = 0; i + 1 < dims_.size(); element /= dims_[i++].size) {
    offset += element % dims_[i].size * dims_[i].stride;
  }
  return data_ + (offset + element * dims_.back().stride) * element_bytes_;
}

void StridedArray::gather(const void* first, int64_t rows, int64_t stride, int64_t bytes, void* to,
                          int64_t to_stride) const {
  constexpr decltype(&copy_elements<1>) kBySize[] = {
      copy_elements<1>, copy_elements<2>, copy_elements<4>, copy_elements<8>, copy_elements<16>};
  if (bytes == 0) return;
  const int shift = std::countr_zero(uint64_t(element_bytes_));
  const int64_t step = std::max<int64_t>(stride >> shift, 1), columns = bytes >> shift;
  const Dimension inner = dims_[0];
  int64_t start = (static_cast<const char*>(first) - data_) >> shift;
  char* out = static_cast<char*>(to);
  if (const int64_t across = inner.stride << shift; dims_.size() == 1) {  // it needs no division
    return kBySize[shift](data_ + start * across, rows, step * across, columns, across, out,
                          to_stride);
  }
  // One run of elements is cut afresh, into the array's own rows, where that gives taller blocks.
  if (const int64_t head = (inner.size - start % inner.size) % inner.size,
      rest = rows * columns - head;
      (rows == 1 || (stride == bytes && to_stride == bytes)) && columns != inner.size &&
      rest >= 2 * inner.size && (columns < inner.size || rows < dims_[1].size)) {
    const int64_t row = inner.size << shift, height = rest / inner.size, skipped = head << shift;
    const char* from = static_cast<const char*>(first);
    gather(from, 1, 0, skipped, out, 0);
    gather(from + skipped, height, row, row, out + skipped, row);
    return gather(from + skipped + height * row, 1, 0, rest % inner.size << shift,
                  out + skipped + height * row, 0);
  }
  // Rows are evenly spaced for as long as a step changes one index only.
  auto outer = dims_.begin();
  int64_t unit = 1;
  for (; outer + 1 != dims_.end() && outer->span <= step; ++outer) unit = outer->span;
  const int64_t down = step / unit * outer->stride << shift;
  while (rows > 0) {
    int64_t count = 1;
    if (rows > 1 && step % unit == 0) {
      count =
          std::clamp<int64_t>((outer->span - start % outer->span - columns) / step + 1, 1, rows);
    }
    for (int64_t done = 0, part = inner.size - start % inner.size; done < columns;
         done += part, part = inner.size) {
      kBySize[shift](address_of(start + done), count, down, std::min(part, columns - done),
                     inner.stride << shift, out + (done << shift), to_stride);
    }
    rows -= count, start += count * step, out += count * to_stride;
  }
}

void StridedArray::pack(void* to) const {
  const int64_t width = dims_.size() > 1 ? dims_[0].size : 1, bytes = width * element_bytes_;
  const int64_t rows = dims_.back().span / width, step = rows_in_a_block(bytes);
  parallel_ranges(divide_up(rows, step), step * bytes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin * step; row < end * step; row += step) {
      gather(data_ + row * bytes, std::min(step, rows - row), bytes, bytes,
             static_cast<char*>(to) + row * bytes, bytes);
    }
  });
}

void StridedArray::for_each_block(int64_t width, const BlockOfRows& body) const {
  const int64_t rows = dims_.back().span / width, bytes = width * element_bytes_;
  const int64_t step = rows_in_a_block(bytes), blocks = std::max<int64_t>(rows / step, 1);
  const auto run = [&](int64_t begin, int64_t end) {
    const Scratch<char> block(std::min(2 * step, rows) * bytes);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i * step, count = i + 1 < blocks ? step : rows - first;
      gather(data_ + first * bytes, count, bytes, bytes, block.data(), bytes);
      body(block.data(), first, count);
    }
  };
  run(0, 1);
  parallel_ranges(blocks - 1, step * bytes,
                  [&](int64_t begin, int64_t end) { run(begin + 1, end + 1); });
}

void RowReader::load(int64_t row, int64_t column, int64_t bytes, bool is_in_columns) {
  int64_t height = top_ < 0 ? kTall : 1;
  if (row == bottom_ && is_in_columns) {
    height = std::max(2 * (bottom_ - top_), kTall);
  } else if (row >= top_ && row < bottom_ && column == right_ && width_ <= kWidest) {
    left_ = 0, right_ = width_, height = kTall;
  } else {
    left_ = column, right_ = column + bytes;
  }
  bytes = right_ - left_;
  height = std::min({height, rows_ - row, room_ / std::max<int64_t>(bytes, 1)});
  top_ = row, bottom_ = row + height;
  strided_->gather(data_ + row * stride_ + left_, height, stride_, bytes, block_->data(), bytes);
}

}  // namespace fbgemm_cpu

// Lets one thread read a matrix of any strides row by row.
#pragma once

#include <algorithm>

#include "fbgemm_cpu/strided.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {

// Dense rows are read where they lie. Others are gathered, ever further ahead while the reads come
// in order. All sizes are in bytes, and no read is longer than `longest`.
class RowReader {
 public:
  RowReader(const void* data, const StridedArray* strided, int64_t rows, int64_t stride,
            int64_t width, int64_t longest)
      : data_(static_cast<const char*>(data)),
        strided_(strided),
        rows_(rows),
        stride_(stride),
        width_(width) {
    if (!strided) return;
    room_ = width > kWidest ? std::min(width, longest) : strided->rows_in_a_block(width) * width;
    block_.emplace(room_);
  }

  // Valid until the next call.
  const void* at(int64_t row, int64_t column, int64_t bytes) {
    if (!strided_) return data_ + row * stride_ + column;
    const bool is_in_columns = column >= left_ && column + bytes <= right_;
    if (!is_in_columns || row < top_ || row >= bottom_) load(row, column, bytes, is_in_columns);
    return block_->data() + (row - top_) * (right_ - left_) + (column - left_);
  }

 private:
  static constexpr int64_t kWidest = 64 << 10;

  void load(int64_t row, int64_t column, int64_t bytes, bool is_in_columns);

  const char* data_;
  const StridedArray* strided_;
  int64_t rows_, stride_, width_, room_ = 0;
  int64_t top_ = -1, bottom_ = -1, left_ = 0, right_ = 0;  // of the block
  std::optional<Scratch<char>> block_;
};

}  // namespace fbgemm_cpu

#include "jagged/dense.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "fbgemm_cpu/strided.h"

namespace fbgemm_cpu {
namespace {

// Blocks of this size keep a part of `a` and a panel of `b` in the L2 cache.
constexpr int64_t kBlockRows = 40 * kTileRows;
constexpr int64_t kBlockDepth = 256;

double& at(const View& block, int64_t row, int64_t column) {
  return static_cast<double*>(block.data)[row * block.row_stride + column * block.column_stride];
}

void multiply_doubles(const View& a, const View& b, const View& c, Update update) {
  for (int64_t i = 0; i < c.rows; ++i) {
    for (int64_t j = 0; j < c.columns; ++j) {
      double sum = 0;
      for (int64_t k = 0; k < a.columns; ++k) sum += at(a, i, k) * at(b, k, j);
      at(c, i, j) = sum * update.scale + (update.accumulate ? at(c, i, j) : 0);
    }
  }
}

using Kernel = void (*)(const View&, const View&, const View&, Update);

void multiply_blocks(Kernel kernel, const View& a, const View& b, const View& c, Update update) {
  // Cutting and staging would show in the time of a small product.
  const bool is_one_block = c.rows <= kBlockRows && a.columns <= kBlockDepth;
  if (is_one_block && size_of(c.type) > 2 && !a.strided && !b.strided)
    return kernel(a, b, c, update);
  for (int64_t row = 0; row < c.rows; row += kBlockRows) {
    const int64_t rows = std::min(kBlockRows, c.rows - row);
    const Staged sums(c.row_range(row, rows));
    if (update.accumulate) sums.load();
    for (int64_t k = 0; k < a.columns; k += kBlockDepth) {
      const int64_t depth = std::min(kBlockDepth, a.columns - k);
      const Staged left(a.row_range(row, rows).column_range(k, depth)),
          right(b.row_range(k, depth));
      kernel(left.load(), right.load(), sums, k > 0 ? Update{update.scale, true} : update);
    }
    sums.store();
  }
}

}  // namespace

void copy_block(View from, View to) {
  if (from.rows == 0 || from.columns == 0) return;
  if (from.column_stride != 1 || to.column_stride != 1)
    from = from.transposed(), to = to.transposed();
  const int64_t size = size_of(from.type);
  if (from.strided) {
    if (from.type != to.type) return copy_block(Staged(from, true).load(), to);
    return from.strided->gather(from.data, from.rows, from.row_stride * size, from.columns * size,
                                to.data, to.row_stride * size);
  }
  if (from.row_stride == from.columns && to.row_stride == to.columns) {
    from.columns *= from.rows;
    from.rows = 1;
  }
  if (from.type != to.type) return FBGEMM_DISPATCH(convert_floats)(from, to);
  for (int64_t row = 0; row < from.rows; ++row) {
    std::memcpy(to.row_range(row, 1).data, from.row_range(row, 1).data, from.columns * size);
  }
}

void zero(View block) {
  if (block.rows == 0 || block.columns == 0) return;
  const int64_t bytes = block.columns * size_of(block.type);
  if (block.row_stride == block.columns) {
    std::memset(block.data, 0, block.rows * bytes);
    return;
  }
  for (int64_t row = 0; row < block.rows; ++row)
    std::memset(block.row_range(row, 1).data, 0, bytes);
}

void multiply(View a, View b, View c, Update update) {
  if (c.rows == 0 || c.columns == 0) return;
  if (a.columns == 0) return update.accumulate ? void() : zero(c);
  if (c.type == NumberType::fp64) return multiply_blocks(multiply_doubles, a, b, c, update);
  // A single column would use one lane of each vector, so the lanes go along k or along m instead.
  if (c.columns == 1 && a.column_stride == 1 && b.row_stride == 1) {
    multiply_blocks(FBGEMM_DISPATCH(multiply_dots), a, b, c, update);
  } else if (c.columns == 1 && a.row_stride == 1 && c.row_stride == 1) {
    multiply_blocks(FBGEMM_DISPATCH(multiply_tiles), b.transposed(), a.transposed(), c.transposed(),
                    update);
  } else {
    multiply_blocks(FBGEMM_DISPATCH(multiply_tiles), a, b, c, update);
  }
}

void softmax_columns(View values, View output) {
  if (values.rows == 0) return;
  if (values.type != NumberType::fp64) {
    const Staged in(values), out(output);
    FBGEMM_DISPATCH(softmax_floats)(in.load(), static_cast<float*>(out.data));
    return out.store();
  }
  for (int64_t j = 0; j < values.columns; ++j) {
    double top = -INFINITY, sum = 0;
    for (int64_t i = 0; i < values.rows; ++i) top = std::max(top, at(values, i, j));
    for (int64_t i = 0; i < values.rows; ++i) {
      sum += at(output, i, j) = std::exp(at(values, i, j) - top);
    }
    for (int64_t i = 0; i < values.rows; ++i) at(output, i, j) /= sum;
  }
}

void softmax_columns_backward(View grad_output, View output, View grad) {
  if (output.rows == 0) return;
  if (output.type != NumberType::fp64) {
    const Staged in(grad_output), weights(output), out(grad);
    FBGEMM_DISPATCH(softmax_floats_backward)
    (in.load(), static_cast<float*>(weights.load().data), static_cast<float*>(out.data));
    return out.store();
  }
  for (int64_t j = 0; j < output.columns; ++j) {
    double mean = 0;
    for (int64_t i = 0; i < output.rows; ++i) mean += at(grad_output, i, j) * at(output, i, j);
    for (int64_t i = 0; i < output.rows; ++i) {
      at(grad, i, j) = (at(grad_output, i, j) - mean) * at(output, i, j);
    }
  }
}

}  // namespace fbgemm_cpu

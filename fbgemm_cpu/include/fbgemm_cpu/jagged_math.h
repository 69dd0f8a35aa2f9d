/// \file
/// Sums, softmax and matrix products over the segments of jagged matrices.
///
/// The matrices of one call have one type, and shapes that agree; offsets are checked, and Error is
/// thrown. Only the first `limit` rows of a segment take part, and output rows that none covers are
/// 0. FP16 and BF16 are computed in FP32. No result depends on the number of threads.
#pragma once

#include "fbgemm_cpu/jagged.h"

namespace fbgemm_cpu {

/// The element type of a View. The first three are those of FloatType.
enum class NumberType { fp32, fp16, bf16, fp64, int32, int64 };

/// The size of one element, in bytes.
constexpr int64_t size_of(NumberType type) {
  if (type == NumberType::fp16 || type == NumberType::bf16) return 2;
  return type == NumberType::fp32 || type == NumberType::int32 ? 4 : 8;
}

/// A view of a matrix. Outputs are contiguous, as is the `output` that a backward pass reads. Other
/// inputs are row-major unless their function says otherwise, with rows any distance apart.
struct View {
  void* data;                    ///< The first element.
  NumberType type;               ///< The type of the elements.
  int64_t rows;                  ///< The number of rows.
  int64_t columns;               ///< The number of columns.
  int64_t row_stride = columns;  ///< The distance between rows, in elements.
  int64_t column_stride = 1;     ///< The distance between columns. One of the strides is 1.
  const StridedArray* strided = nullptr;  ///< Set for an input whose rows must be gathered.

  /// The same shape, `elements` further on in memory.
  View shifted(int64_t elements) const {
    View view = *this;
    view.data = static_cast<char*>(data) + elements * size_of(type);
    return view;
  }

  /// `count` rows, from row `first`.
  View row_range(int64_t first, int64_t count) const {
    void* start = static_cast<char*>(data) + first * row_stride * size_of(type);
    return {start, type, count, columns, row_stride, column_stride, strided};
  }

  /// `count` columns, from column `first`.
  View column_range(int64_t first, int64_t count) const {
    return transposed().row_range(first, count).transposed();
  }

  /// Of one column that holds packed matrices, the one that starts at element `first`.
  View matrix_at(int64_t first, int64_t height, int64_t width) const {
    return {shifted(first).data, type, height, width, width, 1, strided};
  }

  /// The transpose.
  View transposed() const {
    return {data, type, columns, rows, column_stride, row_stride, strided};
  }
};

/// Adds each segment of `values`, cut by `lengths`, at row starts[i] of an `output` of zeros.
/// It takes integers too, which wrap around.
void add_ranges(View values, Integers starts, Integers lengths, View output);

/// Adds to each row of `x`, or multiplies it by, its counterpart in `padded`, or else zeros. It
/// takes integers too, which wrap around.
void combine_with_padded(View x, SpacedItems padded, JaggedShape shape, bool multiplies,
                         View output);

/// Softmax down each column of each segment.
void jagged_softmax(View values, NamedIntegers offsets, int64_t limit, View output);

/// The gradient of jagged_softmax(), from that of its output.
void jagged_softmax_backward(View grad_output, View output, NamedIntegers offsets, int64_t limit,
                             View grad);

/// How one column of numbers holds a square matrix for each segment, one after another.
struct Squares {
  NamedIntegers offsets;  ///< Bounds the segments, whose lengths are the sides.
  NamedIntegers starts;   ///< Where each square starts, from 0, and then the number of elements.
};

/// Softmax along each row of each square, or down each column.
void square_softmax(View values, Squares squares, bool down_columns, View output);

/// The gradient of square_softmax(), from that of its output.
void square_softmax_backward(View grad_output, View output, Squares squares, bool down_columns,
                             View grad);

/// Multiplies segment b of `x` by the b-th of the matrices that start with `y`, packed one after
/// another or else `y_step` elements apart. They may have any strides.
void jagged_dense_product(View x, NamedIntegers offsets, int64_t limit, View y, View output,
                          std::optional<int64_t> y_step = {});

/// Writes x · y + a row of `bias`, for each such row, side by side. The next matrices of `x` and of
/// `y` lie a step of elements further on, and may have any strides.
void grouped_linear(View x, int64_t x_step, View y, int64_t y_step, View bias, View output);

/// Writes the transpose of each segment of `x` times that of `y`, packed from `output` onward.
void jagged_jagged_product(View x, View y, NamedIntegers offsets, int64_t limit, View output);

/// Writes each segment of `x` times the transpose of that of `y`, packed one after another.
/// Entries beyond `limit` rows or columns are 0.
void jagged_outer_product(View x, NamedIntegers x_offsets, View y, NamedIntegers y_offsets,
                          int64_t limit, const Allocate<>& output);

/// Multiplies packed matrices, given as one column and perhaps stored transposed, by the segments
/// of `y`.
void apply_packed_matrices(View matrices, bool transposed, View y, NamedIntegers y_offsets,
                           int64_t limit, View output, NamedIntegers output_offsets);

/// Sums the rows of each segment of `values`, [N, H * D], under `weights`, [B * H, limit], into
/// `output`, [B * H, D].
void weighted_sums(View weights, View values, NamedIntegers offsets, View output);

/// The gradients of weighted_sums(), from that of its output.
void weighted_sums_backward(View grad_output, View weights, View values, NamedIntegers offsets,
                            View grad_weights, View grad_values);

}  // namespace fbgemm_cpu

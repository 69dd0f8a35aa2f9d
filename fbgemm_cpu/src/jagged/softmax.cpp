#include "jagged/ranges.h"
#include "jagged/segments.h"

namespace fbgemm_cpu {
namespace {

// Threads split a block between strips of this many columns, which the kernels take one by one.
constexpr int64_t kStripColumns = 64;
constexpr double kBytesPerElement = 16;

// Calls body(part), where part(matrix) cuts one block of work out of any of the operands.
template <class Body>
void for_each_segment(const View& output, NamedIntegers offsets, int64_t limit, const char* of,
                      Body body) {
  const Segments segments(offsets, limit, output.rows, of);
  segments.zero_the_rest(output);
  const auto measure = [&](int64_t i) {
    return Work{output.columns, kBytesPerElement * segments.length(i) * output.columns};
  };
  parallel_segments(segments.count(), kStripColumns, measure,
                    [&](int64_t i, int64_t first, int64_t count) {
                      // Whole strips, so that where a task ends never decides a kernel's path.
                      for (int64_t j = 0; j < count; j += kStripColumns) {
                        body([&](const View& jagged) {
                          const int64_t columns = std::min(kStripColumns, count - j);
                          return segments.of(jagged, i).column_range(first + j, columns);
                        });
                      }
                    });
}

template <class Body>
void for_each_square(int64_t size, Squares squares, bool down_columns, Body body) {
  const Segments sides(squares.offsets, INT64_MAX, INT64_MAX, "int64");
  const NamedIntegers starts = squares.starts;
  require(starts.size == sides.count() + 1, starts.name, " has ", starts.size,
          " entries, but must have ", sides.count() + 1);
  int64_t total = 0;
  for (int64_t i = 0; i <= sides.count(); ++i) {
    require(starts[i] == total, starts.name, "[", i, "] is ", starts[i],
            ", but the matrices before it hold ", total, " elements");
    if (i < sides.count()) total = plus_product(total, sides.length(i), sides.length(i));
  }
  require_size(size, "the size of x", total, "the sum of the matrices' sizes");
  const auto measure = [&](int64_t i) {
    return Work{sides.length(i), kBytesPerElement * (starts[i + 1] - starts[i])};
  };
  const int64_t step = down_columns ? kStripColumns : 1;
  parallel_segments(sides.count(), step, measure, [&](int64_t i, int64_t first, int64_t count) {
    const int64_t side = sides.length(i);
    for (int64_t j = first; j < first + count; j += step) {
      body([&](const View& flat) {
        if (!down_columns) return flat.row_range(starts[i] + j * side, side);
        return flat.matrix_at(starts[i], side, side).column_range(j, std::min(step, side - j));
      });
    }
  });
}

// The kernels take one stride, so a block that has another is first copied to its result's place.
View beside(const View& block, const View& result) {
  if (block.row_stride == result.row_stride && !block.strided) return block;
  copy_block(block, result);
  return result;
}

}  // namespace

void jagged_softmax(View values, NamedIntegers offsets, int64_t limit, View output) {
  for_each_segment(output, offsets, limit, "values", [&](auto part) {
    softmax_columns(beside(part(values), part(output)), part(output));
  });
}

void jagged_softmax_backward(View grad_output, View output, NamedIntegers offsets, int64_t limit,
                             View grad) {
  for_each_segment(grad, offsets, limit, "output", [&](auto part) {
    softmax_columns_backward(beside(part(grad_output), part(grad)), part(output), part(grad));
  });
}

void square_softmax(View values, Squares squares, bool down_columns, View output) {
  for_each_square(values.rows, squares, down_columns, [&](auto part) {
    softmax_columns(beside(part(values), part(output)), part(output));
  });
}

void square_softmax_backward(View grad_output, View output, Squares squares, bool down_columns,
                             View grad) {
  for_each_square(output.rows, squares, down_columns, [&](auto part) {
    softmax_columns_backward(beside(part(grad_output), part(grad)), part(output), part(grad));
  });
}

}  // namespace fbgemm_cpu

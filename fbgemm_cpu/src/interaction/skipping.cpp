#include "interaction/skipping.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>

#include "fbgemm_cpu/interaction.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

// A task's results stay in the second-level cache, and are enough to pay for packing its operands.
constexpr int64_t kTaskSide = 256;
constexpr int64_t kSharedProducts = 1 << 20;

// Judged from a few rows, or columns, whichever lie in one piece.
bool has_many_zeros(View a) {
  if (a.column_stride != 1) a = a.transposed();
  int64_t seen = 0, zeros = 0;
  for (int64_t row = 0; row < a.rows; row += divide_up(a.rows, 4), seen += a.columns) {
    const auto* values = static_cast<const float*>(a.row_range(row, 1).data);
    zeros += std::count(values, values + a.columns, 0.0f);
  }
  return 10 * zeros > 3 * seen;
}

}  // namespace

bool skipping_product(View a, View b, const float* bias, bool relu, View c) {
  if (a.strided || b.strided) return false;
  if (c.type != NumberType::fp32 || c.columns < 48 || !has_many_zeros(a)) return false;
  const bool is_small = static_cast<double>(c.rows) * c.columns * a.columns < kSharedProducts;
  const int threads = is_small ? 1 : thread_count();
  // Columns are cut only where that gives equal parts.
  const int64_t width = c.columns % kTaskSide ? c.columns : kTaskSide, strips = c.columns / width;
  const int64_t unit = threads / std::gcd<int64_t>(threads, strips);
  const int64_t height = divide_up(c.rows, divide_up(c.rows, kTaskSide * unit) * unit);
  std::atomic<bool> is_done = true;
  parallel_tasks(divide_up(c.rows, height) * strips, threads, [&](int64_t task) {
    const int64_t row = task / strips * height, column = task % strips * width;
    const int64_t rows = std::min(height, c.rows - row);
    if (!FBGEMM_DISPATCH(multiply_nonzeros)(a.row_range(row, rows), b.column_range(column, width),
                                            bias ? bias + column : bias, relu ? 0 : -INFINITY,
                                            c.row_range(row, rows).column_range(column, width))) {
      is_done = false;
    }
  });
  return is_done;
}

}  // namespace fbgemm_cpu

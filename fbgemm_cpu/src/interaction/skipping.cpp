#include "interaction/skipping.h"

#include <atomic>
#include <cmath>
#include <numeric>

#include "fbgemm_cpu/interaction.h"
#include "interaction/rows.h"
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

template <class Real>
void multiply_all(View a, View b, const Real* bias, bool relu, View c) {
  const auto row_of = [&](int64_t row) { return static_cast<Real*>(c.data) + row * c.row_stride; };
  for (int64_t row = 0; bias && row < c.rows; ++row) std::copy_n(bias, c.columns, row_of(row));
  multiply(a, b, c, {.accumulate = bias != nullptr});
  for (int64_t row = 0; relu && row < c.rows; ++row) {
    Real* const x = row_of(row);
    for (int64_t i = 0; i < c.columns; ++i) x[i] = x[i] < 0 ? 0 : x[i];
  }
}

}  // namespace

void skipping_product(View a, View b, const void* bias, bool relu, View c) {
  if (c.rows == 0 || c.columns == 0) return;
  const bool is_small = static_cast<double>(c.rows) * c.columns * a.columns < kSharedProducts;
  const int threads = is_small ? 1 : thread_count();
  // Columns are cut only where that gives equal parts.
  const int64_t width = c.columns % kTaskSide ? c.columns : kTaskSide, strips = c.columns / width;
  const int64_t unit = threads / std::gcd<int64_t>(threads, strips);
  const int64_t height = divide_up(c.rows, divide_up(c.rows, kTaskSide * unit) * unit);
  const auto in_parts = [&]<class Real>(const Real* shifts, auto body) {
    parallel_tasks(divide_up(c.rows, height) * strips, threads, [&](int64_t task) {
      const int64_t row = task / strips * height, column = task % strips * width;
      const int64_t rows = std::min(height, c.rows - row);
      body(a.row_range(row, rows), b.column_range(column, width), shifts ? shifts + column : shifts,
           c.row_range(row, rows).column_range(column, width));
    });
  };
  if (c.type == NumberType::fp32 && c.columns >= 48 && has_many_zeros(a)) {
    std::atomic<bool> is_done = true;
    in_parts(static_cast<const float*>(bias), [&](View x, View y, const float* shifts, View part) {
      const auto kernel = FBGEMM_DISPATCH(multiply_nonzeros);
      if (!kernel(x, y, shifts, relu ? 0 : -INFINITY, part)) is_done = false;
    });
    if (is_done) return;
  }
  with_arithmetic_of(c.type, [&]<class Real>(Real) {
    in_parts(static_cast<const Real*>(bias), [&](View x, View y, const Real* shifts, View part) {
      multiply_all(x, y, shifts, relu, part);
    });
  });
}

}  // namespace fbgemm_cpu

// Memory sets the pace of these loops, so they are not compiled for each instruction set.
#include "fbgemm_cpu/interaction.h"
#include "interaction/rows.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

// The columns whose operands fit the first-level cache together.
constexpr int64_t kRunColumns = 1024;
// The bias's gradient is summed in blocks of this many rows, however the threads share them.
constexpr int64_t kSummedRows = 16;

// Calls body(run, column, count) along a row, where run(matrix) gives that part of a matrix.
template <class Body>
void for_each_run(int64_t row, int64_t columns, Body body) {
  for (int64_t column = 0; column < columns; column += kRunColumns) {
    const int64_t count = std::min(kRunColumns, columns - column);
    body([&](const View& all) { return all.row_range(row, 1).column_range(column, count); }, column,
         count);
  }
}

template <class Real>
void read_bias(const View& bias, Real* to) {
  if (bias.rows) return read_run(bias, to);
  std::fill_n(to, bias.columns, Real{});
}

// Not inlined, as the loop would then be short of registers.
template <class Real>
[[gnu::noinline]] void differentiate_run(const Real* g, const Real* x0, const Real* y,
                                         const Real* b, int64_t count, Real* __restrict to_first,
                                         Real* __restrict to_mixed, Real* __restrict sum) {
  for (int64_t i = 0; i < count; ++i) {
    to_first[i] = g[i] * (y[i] + b[i]);
    sum[i] += to_mixed[i] = g[i] * x0[i];
  }
}

}  // namespace

void cross(View first, View mixed, View bias, View previous, View output) {
  const int64_t columns = output.columns;
  with_arithmetic_of(output.type, [&]<class Real>(Real) {
    const Scratch<Real> shifts(columns);
    read_bias(bias, shifts.data());
    parallel_ranges(output.rows, 16 * columns, [&](int64_t begin, int64_t end) {
      Real spare[4][kRunColumns];
      std::ranges::fill(spare[2], Real{});
      RunReader firsts(first), mixtures(mixed), earlier(previous);
      for (int64_t row = begin; row < end; ++row) {
        for_each_run(row, columns, [&](auto run, int64_t column, int64_t count) {
          const Real *x0 = widened_run(firsts(row, column, count), spare[0]),
                     *y = widened_run(mixtures(row, column, count), spare[1]);
          const Real* x =
              previous.rows ? widened_run(earlier(row, column, count), spare[2]) : spare[2];
          const Real* b = &shifts[column];
          Real* __restrict result = place_of(run(output), spare[3]);
          for (int64_t i = 0; i < count; ++i) result[i] = x0[i] * (y[i] + b[i]) + x[i];
          narrow_run(spare[3], run(output));
        });
      }
    });
  });
}

void cross_backward(View grad_output, View first, View mixed, View bias, View grad_first,
                    View grad_mixed, View grad_bias) {
  const int64_t rows = first.rows, columns = first.columns, blocks = divide_up(rows, kSummedRows);
  with_arithmetic_of(first.type, [&]<class Real>(Real) {
    const Scratch<Real> shifts(columns), sums((blocks + 1) * columns);
    read_bias(bias, shifts.data());
    parallel_ranges(blocks, 20 * kSummedRows * columns, [&](int64_t begin, int64_t end) {
      Real spare[5][kRunColumns];
      RunReader firsts(first), mixtures(mixed), grads(grad_output);
      std::fill_n(sums.data() + begin * columns, (end - begin) * columns, Real{});
      for (int64_t row = begin * kSummedRows; row < std::min(rows, end * kSummedRows); ++row) {
        for_each_run(row, columns, [&](auto run, int64_t column, int64_t count) {
          const Real *x0 = widened_run(firsts(row, column, count), spare[0]),
                     *y = widened_run(mixtures(row, column, count), spare[1]);
          differentiate_run(widened_run(grads(row, column, count), spare[2]), x0, y,
                            &shifts[column], count, place_of(run(grad_first), spare[3]),
                            place_of(run(grad_mixed), spare[4]),
                            &sums[row / kSummedRows * columns + column]);
          narrow_run(spare[3], run(grad_first));
          narrow_run(spare[4], run(grad_mixed));
        });
      }
    });
    if (grad_bias.rows == 0) return;
    Real* total = sums.data() + blocks * columns;
    std::fill_n(total, columns, Real{});
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t i = 0; i < columns; ++i) total[i] += sums[block * columns + i];
    }
    write_run(total, grad_bias);
  });
}

}  // namespace fbgemm_cpu

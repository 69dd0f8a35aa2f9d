// The segments of a jagged matrix, and how threads share them.
#pragma once

#include <algorithm>

#include "jagged/dense.h"
#include "jagged/placement.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {

// Checked segments, cut to `limit` rows.
class Segments {
 public:
  Segments(NamedIntegers offsets, int64_t limit, int64_t rows, const char* of)
      : offsets_(offsets), limit_(limit) {
    require_offsets(offsets, rows, of);
  }

  int64_t count() const { return segment_count(offsets_); }
  int64_t start(int64_t i) const { return offsets_[i]; }
  int64_t uncut_length(int64_t i) const { return offsets_[i + 1] - offsets_[i]; }
  int64_t length(int64_t i) const { return std::min(uncut_length(i), limit_); }
  View of(const View& jagged, int64_t i) const { return jagged.row_range(offsets_[i], length(i)); }

  // Zeroes the rows that no segment covers.
  void zero_the_rest(const View& jagged) const {
    int64_t covered = 0;
    for (int64_t i = 0; i < count(); covered = offsets_[i] + length(i), ++i) {
      if (covered < offsets_[i]) zero(jagged.row_range(covered, offsets_[i] - covered));
    }
    zero(jagged.row_range(covered, jagged.rows - covered));
  }

 private:
  Integers offsets_;
  int64_t limit_;
};

// One segment's share of a kernel: `size` independent parts, such as rows of its output.
struct Work {
  int64_t size;
  double bytes;  // moving this many would take as long
};

inline double product_bytes(double m, double k, double n) {
  return m * k * n / 2 + 4 * (m * k + k * n + m * n);
}

// Calls body(segment, first, count) on ranges of parts that start at multiples of `step`. Tasks
// hold equal work, so that all threads share one long segment among many short ones.
template <class Measure, class Body>
void parallel_segments(int64_t segments, int64_t step, Measure measure, Body body) {
  constexpr double kSegmentBytes = 512, kTasksPerThread = 16;
  Scratch<double> before(segments + 1);
  double total = before[0] = 0;
  for (int64_t i = 0; i < segments; ++i) before[i + 1] = total += measure(i).bytes + kSegmentBytes;
  const int threads = total < 2 * kTaskBytes ? 1 : thread_count();
  const int64_t tasks = threads == 1 ? 1 : std::min(total / kTaskBytes, threads * kTasksPerThread);
  const auto start_of = [&](int64_t task) -> std::pair<int64_t, int64_t> {
    if (task == 0 || task == tasks) return {task == 0 ? 0 : segments, 0};
    const double done = total * task / tasks;
    const int64_t i = std::upper_bound(&before[0], &before[segments], done) - &before[1];
    const int64_t part = (done - before[i]) / (before[i + 1] - before[i]) * measure(i).size;
    return {i, part / step * step};
  };
  parallel_tasks(tasks, threads, [&](int64_t task) {
    auto [i, first] = start_of(task);
    for (const auto [last, end] = start_of(task + 1); i <= last; ++i, first = 0) {
      const int64_t count = (i < last ? measure(i).size : end) - first;
      if (count > 0) body(i, first, count);
    }
  });
}

}  // namespace fbgemm_cpu

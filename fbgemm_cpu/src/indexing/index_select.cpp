#include "indexing/index_select.h"

#include <atomic>
#include <string>

#include "indexing/features.h"
#include "jagged/placement.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

// What finding a row costs, in bytes of copying.
constexpr int64_t kRowBytes = 16;
constexpr int64_t kLongRowBytes = 2048;

int64_t row_cost(const RowSelection& selection) { return selection.row_bytes + kRowBytes; }

// Long rows are placed as jagged ones are, which takes a large output past the cache.
void place_rows(const RowSelection& selection) {
  const int64_t count = selection.indices.size, stride = selection.matrix_stride;
  const Scratch<Placement> list(count);
  for (int64_t i = 0; i < count; ++i) {
    if (uint64_t(selection.indices[i]) >= uint64_t(selection.rows)) fail_index(selection, i);
    list[i] = {i, selection.indices[i] * stride, 1};
  }
  SpacedItems rows({selection.matrix, selection.rows, selection.row_bytes});
  rows.extent = (selection.rows - 1) * stride + selection.row_bytes;
  rows.strided = selection.strided;
  place({list.data(), size_t(count)}, rows, 0, count, selection.selected);
}

}  // namespace

void fail_index(const RowSelection& selection, int64_t position) {
  const std::string which = selection.number < 0 ? "" : std::to_string(selection.number);
  fail(selection.name, which.empty() ? "" : "[" + which + "]", "[", position, "] is ",
       selection.indices[position], ", outside [0, ", selection.rows, ")");
}

void select_rows(std::span<const RowSelection> selections, bool side_by_side) {
  const auto is_long = [](const RowSelection& one) {
    return one.row_bytes >= kLongRowBytes && one.selected_stride == one.row_bytes;
  };
  if (selections.size() == 1 && is_long(selections[0])) return place_rows(selections[0]);
  const auto gather = FBGEMM_DISPATCH(gather_rows);
  if (side_by_side && !selections.empty()) {
    int64_t cost = 0;
    for (const RowSelection& selection : selections) cost += row_cost(selection);
    parallel_ranges(selections[0].indices.size, cost, [&](int64_t begin, int64_t end) {
      constexpr int64_t kBlock = 32;  // rows of the output that are written at a time
      for (; begin < end; begin += kBlock) {
        for (const RowSelection& one : selections)
          gather(one, begin, std::min(end, begin + kBlock));
      }
    });
    return;
  }
  // Threads share the bytes evenly, however the selections differ in length and width.
  std::vector<int64_t> bounds = {0};
  for (const RowSelection& one : selections) {
    bounds.push_back(bounds.back() + one.indices.size * row_cost(one));
  }
  parallel_pieces(bounds, 1, [&](int64_t s, int64_t begin, int64_t end) {
    const int64_t cost = row_cost(selections[s]);
    gather(selections[s], divide_up(begin - bounds[s], cost), divide_up(end - bounds[s], cost));
  });
}

void add_rows(std::span<const RowSelection> selections, std::span<const SumType> types) {
  const auto cost_of = [](const RowSelection& one) {
    return double(one.indices.size) * row_cost(one) + double(one.rows) * one.row_bytes;
  };
  double total = 0;
  for (const RowSelection& selection : selections) total += cost_of(selection);
  const int threads = total < 2 * kTaskBytes ? 1 : thread_count();
  // A task owns a range of a matrix's rows and reads all of its indices, so no two tasks meet.
  struct Task {
    size_t selection;
    int64_t begin, end;
  };
  std::vector<Task> tasks;
  for (size_t s = 0; s < selections.size(); ++s) {
    const RowSelection& one = selections[s];
    if (one.rows == 0 && one.indices.size > 0) fail_index(one, 0);
    const double share =
        std::min(cost_of(one) / kTaskBytes, cost_of(one) * threads / (total + 1) + 0.5);
    const int64_t step = divide_up(one.rows, std::max<int64_t>(share, 1));
    for (int64_t row = 0; row < one.rows; row += step) {
      tasks.push_back({s, row, row + std::min(step, one.rows - row)});
      if (tasks.back().end == one.rows) break;
    }
  }
  parallel_tasks(tasks.size(), threads, [&](int64_t t) {
    const auto [s, begin, end] = tasks[t];
    FBGEMM_DISPATCH(scatter_rows)(selections[s], types[s], begin, end);
  });
}

bool add_scaled(const ScaledVectors& terms, float* matrix, int64_t height) {
  // As above, each thread reads all the rows' numbers. That costs far less than sorting them.
  const int threads =
      4.0 * (terms.rows.size + height) * terms.dim < 4 * kTaskBytes ? 1 : thread_count();
  // Rows that come up several times are taken in parts that stay in the cache, as long as reading
  // the numbers once more costs less than fetching those rows again.
  constexpr int64_t kPartBytes = 8 << 20;
  const int64_t wanted = terms.rows.size > 2 * height ? 4 * height * terms.dim / kPartBytes : 1;
  const int parts =
      divide_up(std::max<int64_t>(std::min(wanted, terms.dim / 8), 1), threads) * threads;
  std::atomic<bool> is_done = true;
  parallel_tasks(parts, threads, [&](int64_t part) {
    if (!FBGEMM_DISPATCH(add_scaled_part)(terms, matrix, height, part, parts)) is_done = false;
  });
  return is_done;
}

}  // namespace fbgemm_cpu

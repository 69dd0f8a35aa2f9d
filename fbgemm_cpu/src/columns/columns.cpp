#include "columns/columns.h"

#include <cstring>
#include <vector>

#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/strided.h"
#include "runtime/one_thread.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

// A block's sources and targets fit in the first-level cache together.
constexpr int64_t kBlockBytes = 8 << 10;
// Beyond this, input and output together overflow the last-level cache, where an ordinary store
// would first read the line that it is about to overwrite.
constexpr int64_t kStreamedBytes = 12 << 20;
// The source of the columns that no move reaches.
alignas(64) constexpr char kZeros[2048] = {};

template <class Matrix>
void check_range(std::span<const Matrix> matrices, int64_t which, int64_t column, int64_t width,
                 const char* name, size_t i, const char* verb) {
  require(which >= 0 && which < std::ssize(matrices), name, "[", i, "] ", verb, " tensor ", which,
          ", outside [0, ", matrices.size(), ")");
  const int64_t columns = matrices[which].columns;
  require(column >= 0 && width >= 0 && width <= columns - column, name, "[", i, "] ", verb, " ",
          width, " columns from column ", column, " of tensor ", which, ", which has ", columns);
}

// Turns the moves into one target, given from left to right, into its steps.
class RowPlanner {
 public:
  // Returns whether part of the move is a sum.
  bool add_move(ColumnStep move) {
    zero_up_to(move.to);
    const int64_t added = std::min(written_ - move.to, move.bytes);
    append({move.from, move.from_stride, move.to, added, move.prefetch, true});
    append({move.from + added, move.from_stride, move.to + added, move.bytes - added, move.prefetch,
            false});
    written_ = std::max(written_, move.to + move.bytes);
    has_sums |= added > 0;
    return added > 0;
  }

  void zero_up_to(int64_t end) {
    while (written_ < end) {
      const int64_t bytes = std::min<int64_t>(end - written_, sizeof kZeros);
      steps.push_back({kZeros, 0, written_, bytes, 0, false});
      written_ += bytes;
    }
  }

  std::vector<ColumnStep> steps;
  bool has_sums = false;

 private:
  // Joins a step to the one before it where both their sources and their targets are adjacent.
  void append(const ColumnStep& step) {
    if (step.bytes == 0) return;
    if (!steps.empty()) {
      ColumnStep& last = steps.back();
      if (last.adds == step.adds && last.to + last.bytes == step.to &&
          last.from + last.bytes == step.from && last.from_stride == step.from_stride) {
        last.bytes += step.bytes;
        return;
      }
    }
    steps.push_back(step);
  }

  int64_t written_ = 0;
};

// One row has no work to share out by rows, so its bytes are shared out instead.
void copy_single_row(const TargetPlan& target) {
  parallel_ranges(target.row_bytes, 2, [&](int64_t begin, int64_t end) {
    const auto before = [&](const ColumnStep& step) { return step.to + step.bytes <= begin; };
    for (auto step = std::partition_point(target.steps.begin(), target.steps.end(), before);
         step != target.steps.end() && step->to < end; ++step) {
      const int64_t first = std::max(begin, step->to);
      std::memcpy(target.data + first, step->from + (first - step->to),
                  std::min(end, step->to + step->bytes) - first);
    }
  });
}

// Calls body(sources, targets, rows) on blocks of rows, for which strided sources are gathered.
template <class Body>
void in_dense_blocks(std::span<const ColumnSource> sources, std::span<const ColumnTarget> targets,
                     int64_t rows, int64_t size, Body body) {
  constexpr int64_t kDenseBytes = 128 << 10;  // enough to pay for a plan of its own
  int64_t width = 0;
  for (const ColumnSource& source : sources) width += source.strided ? source.columns * size : 0;
  const int64_t step = std::min(rows, divide_up(kDenseBytes, 16 * width) * 16);
  parallel_ranges(divide_up(rows, step), step * width, [&](int64_t begin, int64_t end) {
    const OneThread alone;
    const Scratch<char> block(step * width);
    for (int64_t first = begin * step; first < end * step; first += step) {
      const int64_t count = std::min(step, rows - first);
      std::vector from(sources.begin(), sources.end());
      std::vector to(targets.begin(), targets.end());
      for (char* next = block.data(); ColumnSource& source : from) {
        source.data = static_cast<const char*>(source.data) + first * source.row_stride * size;
        if (!source.strided) continue;
        const int64_t bytes = source.columns * size;
        source.strided->gather(source.data, count, bytes, bytes, next, bytes);
        source.data = next, source.strided = nullptr, next += count * bytes;
      }
      for (ColumnTarget& target : to) {
        target.data = static_cast<char*>(target.data) + first * target.columns * size;
      }
      body(from, to, count);
    }
  });
}

}  // namespace

void move_columns(std::span<const ColumnSource> sources, std::span<const ColumnTarget> targets,
                  std::span<const ColumnMove> moves, const char* name, int64_t rows,
                  int64_t element_bytes, ColumnElement element) {
  for (size_t i = 0; i < moves.size(); ++i) {
    const ColumnMove& move = moves[i];
    check_range(sources, move.source, move.source_column, move.width, name, i, "reads");
    check_range(targets, move.target, move.target_column, move.width, name, i, "writes");
  }
  if (rows == 0) return;
  int64_t row_bytes = 0;
  for (const ColumnTarget& target : targets) row_bytes += target.columns * element_bytes;
  if (row_bytes == 0) return;
  if (std::ranges::any_of(sources, &ColumnSource::strided)) {
    return in_dense_blocks(sources, targets, rows, element_bytes,
                           [&](auto& from, auto& to, int64_t count) {
                             move_columns(from, to, moves, name, count, element_bytes, element);
                           });
  }

  std::vector<ColumnMove> sorted(moves.begin(), moves.end());
  const auto by_target = [](const ColumnMove& a, const ColumnMove& b) {
    return std::pair(a.target, a.target_column) < std::pair(b.target, b.target_column);
  };
  if (!std::is_sorted(sorted.begin(), sorted.end(), by_target)) {
    std::stable_sort(sorted.begin(), sorted.end(), by_target);
  }

  // A source that is read once over is prefetched from left to right, which memory serves fastest.
  std::vector<int64_t> read(sources.size()), prefetched(sources.size());
  for (const ColumnMove& move : sorted) read[move.source] += move.width;

  std::vector<RowPlanner> planners(targets.size());
  for (const ColumnMove& move : sorted) {
    if (move.width == 0) continue;
    const ColumnSource& source = sources[move.source];
    const bool whole = read[move.source] == source.columns;
    const int64_t prefetch = whole ? prefetched[move.source] - move.source_column : 0;
    prefetched[move.source] += move.width;
    const bool sums = planners[move.target].add_move(
        {static_cast<const char*>(source.data) + move.source_column * element_bytes,
         source.row_stride * element_bytes, move.target_column * element_bytes,
         move.width * element_bytes, prefetch * element_bytes, false});
    require(!sums || element != ColumnElement::opaque, name, " writes column ", move.target_column,
            " of tensor ", move.target, " twice, but only floats can be summed");
  }

  const bool is_large = rows * row_bytes >= kStreamedBytes && active_isa() != Isa::portable;
  std::vector<TargetPlan> plans;
  for (size_t t = 0; t < targets.size(); ++t) {
    RowPlanner& planner = planners[t];
    const int64_t bytes = targets[t].columns * element_bytes;
    planner.zero_up_to(bytes);
    const TargetPlan plan{static_cast<char*>(targets[t].data), bytes, planner.steps,
                          is_large && !planner.has_sums};
    if (rows == 1 && !planner.has_sums) {
      copy_single_row(plan);
    } else if (bytes > 0) {
      plans.push_back(plan);
    }
  }
  if (plans.empty()) return;

  const ColumnPlan plan{plans, element, divide_up(kBlockBytes, row_bytes)};
  const auto kernel = FBGEMM_DISPATCH(move_column_rows);
  parallel_ranges(rows, 2 * row_bytes,
                  [&](int64_t begin, int64_t end) { kernel(plan, begin, end); });
}

}  // namespace fbgemm_cpu

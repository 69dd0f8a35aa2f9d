// The second half of the backward pass: shares the sorted lookups among threads, and finds each
// row's gradients for the optimizer.
#include <atomic>
#include <deque>

#include "embedding/gradient_places.h"
#include "embedding/kernels.h"
#include "embedding/sorted_lookups.h"
#include "embedding/step.h"
#include "embedding/table_lock.h"
#include "fbgemm_cpu/error.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

// A hot row, one with more lookups than this, is summed in parts of this many. Threads can share
// such a row, and its sum does not depend on how they do.
constexpr int64_t kPart = 2048;

int threads_for(const Plan& plan) {
  double bytes = 0;
  for (const Stretch& s : plan.stretches()) {
    bytes += double(plan.position(s.end) - plan.position(s.first)) * (8 * s.feature->dim + 128);
  }
  return bytes < 4 * kTaskBytes ? 1 : thread_count();
}

// One thread's lists, each with room for a part.
struct Workspace {
  Workspace(int64_t dim, int64_t lookups, const GradientPlaces& places)
      : vectors(3 * padded(dim) + kGroupFloats),
        parts(divide_up(lookups, kPart) + kLookahead),
        reader(places) {}

  Scratch<RowPointer> gradients{kPart + kLookahead};
  Scratch<float> weights{kPart};
  Scratch<int64_t> rows{kPart + kLookahead};
  Scratch<int64_t> bounds{kPart + 1};
  Scratch<float> vectors;
  Scratch<RowPointer> parts;  // the partial sums of a hot row
  GradientPlaces::Reader reader;
  int64_t skipped = 0;
};

class Backward {
 public:
  Backward(Plan& plan, const StackedTables& tables, ConstFloatArray gradient)
      : threads(threads_for(plan)),
        sorted(plan, tables, threads),
        total(sorted.table_starts[tables.count]),
        plan_(plan),
        gradient_type_(gradient.type),
        is_weighted_(plan.batch.sample_weights || plan.batch.pooling == Pooling::mean),
        places_(plan, gradient, {sorted.table_starts.data(), size_t(tables.count + 1)}, threads),
        slot_size_(padded(tables.widest)),
        partial_sums_(2 * divide_up(total, kPart) * (total > kPart ? slot_size_ : 0)),
        parts_done_(divide_up(total, kPart)) {
    std::fill_n(parts_done_.data(), divide_up(total, kPart), 0);
  }

  // Returns the number of rows that it skipped.
  int64_t run(const Step& step, const StackedTables& tables) {
    const int64_t tasks = threads == 1 ? 1 : std::min<int64_t>(threads * 16, divide_up(total, 64));
    const int64_t* starts = sorted.table_starts.data();
    // All memory is taken before any row is written, so that running out of it changes nothing.
    std::deque<Workspace> workspaces;
    while (std::ssize(workspaces) < std::min<int64_t>(threads, tasks))
      workspaces.emplace_back(tables.widest, total, places_);
    parallel_workers(tasks, threads, [&](TaskQueue& queue) {
      Workspace& workspace = workspaces[queue.worker()];
      for (int64_t task; (task = queue.claim()) >= 0;) {
        const int64_t first = total * task / tasks, end = total * (task + 1) / tasks;
        int64_t table = std::upper_bound(starts, starts + tables.count, first) - starts - 1;
        for (; table < tables.count && starts[table] < end; ++table) {
          if (!step.frozen.empty() && step.frozen[table]) continue;
          const RowPointer base = workspace.reader.base(table);
          const Span span{step, tables[table], starts[table], starts[table + 1], base, workspace};
          update_span(span, boundary(span, first), boundary(span, end));
        }
      }
    });
    int64_t skipped = 0;
    for (const Workspace& workspace : workspaces) skipped += workspace.skipped;
    return skipped;
  }

  const int threads;
  SortedLookups sorted;
  const int64_t total;

 private:
  // The entries of one table, as one thread works on them.
  struct Span {
    const Step& step;
    const StackedTable& table;
    int64_t first, end;
    RowPointer gradients;
    Workspace& workspace;
  };

  int64_t row_at(int64_t entry) const { return sorted.row_of(sorted.entries[entry]); }

  // The first entry in [first, end) whose row is at least `row`.
  int64_t find_row(int64_t first, int64_t end, int64_t row) const {
    const Entry* entries = sorted.entries.data();
    return std::partition_point(entries + first, entries + end,
                                [&](Entry entry) { return sorted.row_of(entry) < row; }) -
           entries;
  }

  // Moves back to where a row, or a part of a hot one, starts.
  int64_t boundary(const Span& span, int64_t entry) const {
    if (entry <= span.first || entry >= span.end) return std::clamp(entry, span.first, span.end);
    return entry - (entry - find_row(span.first, entry, row_at(entry))) % kPart;
  }

  void update_span(const Span& span, int64_t first, int64_t end) {
    while (first < end) {
      const int64_t row = row_at(first);
      const bool is_hot = (first > span.first && row_at(first - 1) == row) ||
                          (first + kPart < span.end && row_at(first + kPart) == row);
      first = is_hot ? sum_part(span, first) : update_whole_rows(span, first, end);
    }
  }

  // Fills the workspace's gradients and weights.
  void find_gradients(const Span& span, int64_t first, int64_t count) const {
    const Entry* entries = &sorted.entries[first];
    const Entry mask = sorted.source_of(~Entry{0});
    RowPointer* gradients = span.workspace.gradients.data();
    const RowPointer base = span.gradients;
    const int64_t* places = places_.offsets();
    if (!plan_.is_pooled) {
      const int64_t stride = span.table.feature->dim * size_of(gradient_type_);
      for (int64_t i = 0; i < count; ++i) gradients[i] = base + (entries[i] & mask) * stride;
    } else if (!is_weighted_) {
      for (int64_t i = 0; i < count; ++i) gradients[i] = base + places[entries[i] & mask];
    } else {
      const float* sample_weights = plan_.batch.sample_weights;
      const bool is_mean = plan_.batch.pooling == Pooling::mean;
      const Integers offsets = plan_.offsets;
      for (int64_t i = 0; i < count; ++i) {
        const int64_t source = entries[i] & mask,
                      bag = sample_weights ? sorted.bags[source] : source;
        const float weight = sample_weights ? sample_weights[source] : 1;
        span.workspace.weights[i] = is_mean ? weight / (offsets[bag + 1] - offsets[bag]) : weight;
        gradients[i] = base + places[bag];
      }
    }
    std::fill_n(gradients + count, kLookahead, gradients[count - 1]);
  }

  const float* weights_in(const Workspace& workspace) const {
    return is_weighted_ ? workspace.weights.data() : nullptr;
  }

  // Updates as many rows from `first` on as fit in the workspace. Returns where they end.
  int64_t update_whole_rows(const Span& span, int64_t first, int64_t end) const {
    if (end > first + kPart) end = find_row(first, first + kPart, row_at(first + kPart));
    if (end < span.end && row_at(end - 1) == row_at(end)) end = find_row(first, end, row_at(end));
    Workspace& workspace = span.workspace;
    find_gradients(span, first, end - first);

    const Entry* entries = &sorted.entries[first];
    const int shift = sorted.source_bits;
    int64_t *rows = workspace.rows.data(), *bounds = workspace.bounds.data();
    int64_t count = 0, previous = -1;
    for (int64_t i = 0; i < end - first; ++i) {
      // Stores that are later overwritten cost less than a branch on where rows end.
      const int64_t row = rows[count] = entries[i] >> shift;
      bounds[count] = i;
      count += row != std::exchange(previous, row);
    }
    bounds[count] = end - first;
    std::fill_n(rows + count, kLookahead, previous);
    workspace.skipped +=
        update_rows_(span.step, {&span.table, rows, bounds, count, workspace.gradients.data(),
                                 weights_in(workspace), gradient_type_, workspace.vectors.data()});
    return end;
  }

  // Within kPart entries start at most two parts: the last of one row, and the first of the next.
  float* slot(int64_t entry, bool is_first_part) const {
    return &partial_sums_[(entry / kPart * 2 + is_first_part) * slot_size_];
  }

  // Sums one part of a hot row, and updates the row if all its other parts are done.
  int64_t sum_part(const Span& span, int64_t first) {
    const int64_t row = row_at(first), dim = span.table.feature->dim;
    const int64_t row_first = find_row(span.first, first, row);
    const int64_t row_end = find_row(first, span.end, row + 1);
    const int64_t count = std::min(kPart, row_end - first);
    const int64_t parts = divide_up(row_end - row_first, kPart);
    Workspace& workspace = span.workspace;
    find_gradients(span, first, count);
    FBGEMM_DISPATCH(gradient_summer)(gradient_type_, dim)(workspace.gradients.data(),
                                                          weights_in(workspace), count, dim,
                                                          slot(first, first == row_first));
    if (std::atomic_ref(parts_done_[row_first / kPart]).fetch_add(1) + 1 < parts)
      return first + count;

    RowPointer* sums = workspace.parts.data();
    for (int64_t part = 0; part < parts + kLookahead; ++part) {
      const int64_t entry = row_first + std::min(part, parts - 1) * kPart;
      sums[part] = reinterpret_cast<RowPointer>(slot(entry, part == 0));
    }
    std::fill_n(workspace.rows.data(), 1 + kLookahead, row);
    const int64_t bounds[] = {0, parts};
    workspace.skipped +=
        update_rows_(span.step, {&span.table, workspace.rows.data(), bounds, 1, sums, nullptr,
                                 FloatType::fp32, workspace.vectors.data()});
    return first + count;
  }

  const Plan& plan_;
  const FloatType gradient_type_;
  const bool is_weighted_;
  const GradientPlaces places_;
  const int64_t slot_size_;
  Scratch<float> partial_sums_;
  Scratch<int64_t> parts_done_;
  int64_t (*const update_rows_)(const Step&, const RowList&) = FBGEMM_DISPATCH(update_rows);
};

void refuse_pruned(const Batch& batch) {
  require(!batch.skip_pruned, "a backward pass cannot skip pruned rows");
}

}  // namespace

int64_t update(std::span<uint8_t> weights, const Batch& batch, ConstFloatArray gradient,
               const Optimizer& optimizer, const OptimizerState& state, Progress progress) {
  refuse_pruned(batch);
  Plan plan(batch, weights.size(), gradient.size);
  const StackedTables tables(batch.features, !state.ids.empty());
  Backward backward(plan, tables, gradient);
  const TableLock lock(weights.data(), TableLock::writer);
  Optimizer now = optimizer;
  if (progress.steps) now.step = uint64_t(*progress.steps) + 1;
  if (progress.updates) now.updates = *progress.updates;
  const int64_t skipped = backward.run(Step(weights.data(), tables, now, state), tables);
  if (progress.steps) *progress.steps = now.step;
  if (progress.updates) ++*progress.updates;
  if (progress.skipped) *progress.skipped = uint64_t(*progress.skipped) + skipped;
  return skipped;
}

void row_gradients(const Batch& batch, ConstFloatArray gradient, const AllocateRows& allocate) {
  refuse_pruned(batch);
  Plan plan(batch, kAnySize, gradient.size);
  const StackedTables tables(batch.features);
  const int64_t dim = tables.widest;
  for (const Feature& feature : batch.features) {
    require(feature.dim == dim, "a sparse gradient needs tables of one dimension, but table ",
            feature.table, " has ", feature.dim, " and another has ", dim);
  }
  Backward backward(plan, tables, gradient);

  // Renumbering the rows by their rank makes the sums a step on compact tables.
  SortedLookups& sorted = backward.sorted;
  const Scratch<int64_t> distinct(backward.total + 1);
  const Scratch<Feature> compact(tables.count);
  int64_t count = 0;
  for (int64_t table = 0; table < tables.count; ++table) {
    const int64_t first = count;
    int64_t previous = -1;
    for (int64_t i = sorted.table_starts[table]; i < sorted.table_starts[table + 1]; ++i) {
      const int64_t row = sorted.row_of(sorted.entries[i]);
      distinct[count] = tables[table].first_row + row;
      count += row != std::exchange(previous, row);
      sorted.entries[i] -= Entry(row - (count - 1 - first)) << sorted.source_bits;
    }
    compact[table] = {table, first * dim * 4, count - first, dim, dim * 4, RowFormat::fp32};
  }
  const auto [rows, sums] = allocate(count);
  std::copy_n(distinct.data(), count, rows);
  const StackedTables targets({compact.data(), size_t(tables.count)});
  Step summing(reinterpret_cast<uint8_t*>(sums), targets, {}, {});
  summing.only_sums = true;
  backward.run(summing, targets);
}

}  // namespace fbgemm_cpu

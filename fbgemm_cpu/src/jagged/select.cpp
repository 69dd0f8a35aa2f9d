#include "jagged/placement.h"
#include "jagged/ranges.h"
#include "sparse/segments.h"

namespace fbgemm_cpu {
namespace {

inline int64_t checked_index(Integers indices, int64_t i, int64_t size) {
  const int64_t index = indices[i];
  require(index >= 0 && index < size, "indices[", i, "] is ", index, ", outside [0, ", size, ")");
  return index;
}

void gather(RunList& list, SpacedItems values, const Allocate<>& output) {
  const Runs runs = list.finish();
  if (values.are_joined()) return copy_runs(runs, values, output(runs.total()));
  Scratch<Placement> placements(runs.count);
  for (int64_t i = 0; i < runs.count; ++i) {
    placements[i] = {runs.offsets[i], runs.starts[i] * values.stride,
                     runs.offsets[i + 1] - runs.offsets[i]};
  }
  place({placements.data(), size_t(runs.count)}, values, 0, runs.total(), output(runs.total()));
}

// Checked slices: the row at which each starts, and the rows of its segment from there on.
class Tails {
 public:
  Tails(const Slices& slices, int64_t size, const char* of)
      : starts_(slices.starts), offsets_(slices.lengths.size + 1) {
    const NamedIntegers lengths = slices.lengths;
    checked_offsets(lengths, size, of, offsets_.data());
    if (!starts_) return;
    const NamedIntegers starts = *starts_;
    require(starts.size == lengths.size, "the size of ", starts.name, " is ", starts.size,
            ", but must equal that of ", lengths.name, ", ", lengths.size);
    for (int64_t i = 0; i < starts.size; ++i) {
      require(starts[i] >= 0 && starts[i] <= lengths[i], starts.name, "[", i, "] is ", starts[i],
              ", outside [0, ", lengths[i], "]");
    }
  }

  int64_t start(int64_t i) const { return offsets_[i] + (starts_ ? (*starts_)[i] : 0); }
  int64_t length(int64_t i) const { return offsets_[i + 1] - start(i); }

 private:
  std::optional<NamedIntegers> starts_;
  Scratch<int64_t> offsets_;
};

}  // namespace

int64_t checked_offsets(NamedIntegers lengths, int64_t size, const char* of, int64_t* offsets) {
  const int64_t total = row_offsets(lengths, lengths.size, lengths.name, offsets);
  require(total <= size, "the sum of ", lengths.name, " is ", total, ", but ", of, " holds only ",
          size);
  return total;
}

void gather_ranges(SpacedItems values, Integers starts, Integers lengths,
                   const Allocate<>& gathered) {
  require_size(lengths.size, "the number of lengths", starts.size, "the number of starts");
  RunList list(starts.size);
  for (int64_t i = 0; i < starts.size; ++i) {
    require_range(starts[i], lengths[i], "starts and lengths", values.size, "values");
    list.add(starts[i], lengths[i]);
  }
  gather(list, values, gathered);
}

void select_segments(SpacedItems values, Integers lengths, Integers indices, void* selected_lengths,
                     const Allocate<>& selected) {
  Scratch<int64_t> offsets(lengths.size + 1);
  checked_offsets({lengths, "lengths"}, values.size, "values", offsets.data());
  RunList list(indices.size);
  for (int64_t i = 0; i < indices.size; ++i) {
    const int64_t index = checked_index(indices, i, lengths.size);
    const int64_t start = offsets[index], length = offsets[index + 1] - start;
    set(selected_lengths, lengths, i, length);
    list.add(start, length);
  }
  gather(list, values, selected);
}

void select_segments_by_ends(SpacedItems values, Integers indices, Integers input_ends,
                             Integers output_ends, const Allocate<>& selected) {
  require_size(output_ends.size, "the size of output_offsets", indices.size, "that of indices");
  require_rising(output_ends, "output_offsets");
  RunList list(indices.size);
  for (int64_t i = 0, packed = 0; i < indices.size; packed = output_ends[i++]) {
    const int64_t index = checked_index(indices, i, input_ends.size);
    const int64_t start = index > 0 ? input_ends[index - 1] : 0, length = output_ends[i] - packed;
    const int64_t available = static_cast<uint64_t>(input_ends[index]) - start;
    require_range(start, available, "input_offsets", values.size, "values");
    require(length <= available, "output_offsets give segment ", i, " ", length,
            " rows, but input_offsets give it only ", available);
    list.add(start, length);
  }
  gather(list, values, selected);
}

int64_t key_count(int64_t bags, int64_t batch_size) {
  require(batch_size > 0 ? bags % batch_size == 0 : batch_size == 0 && bags == 0, "batch_size is ",
          batch_size, ", but must divide the ", bags, " lengths");
  return batch_size > 0 ? bags / batch_size : 0;
}

void select_from_keys(Items values, Items weights, Integers lengths, Integers offsets,
                      Integers indices, int64_t batch_size, void* selected_lengths,
                      const Allocate<SelectedBags>& selected) {
  require_size(offsets.size, "the size of offsets", lengths.size + 1, "that of lengths + 1");
  const int64_t keys = key_count(lengths.size, batch_size);
  for (int64_t i = 0; i < indices.size; ++i) checked_index(indices, i, batch_size);
  RunList list(keys * indices.size);
  for (int64_t key = 0; key < keys; ++key) {
    for (int64_t i = 0; i < indices.size; ++i) {
      const int64_t bag = key * batch_size + indices[i];
      const int64_t start = offsets[bag], end = offsets[bag + 1], length = lengths[bag];
      require_range(start, length, "offsets and lengths", values.size, "values");
      require(start + length == end, "lengths give a bag ", length, " rows, but offsets give it ",
              start, " to ", end);
      set(selected_lengths, lengths, key * indices.size + i, length);
      list.add(start, length);
    }
  }
  const Runs runs = list.finish();
  const SelectedBags output = selected(runs.total());
  copy_runs(runs, values, output.values);
  copy_runs(runs, weights, output.weights);
}

void slice_segments(SpacedItems values, Slices slices, int64_t limit, void* kept_lengths,
                    const Allocate<>& kept) {
  const Tails tails(slices, values.size, "values");
  RunList list(slices.lengths.size);
  for (int64_t i = 0; i < slices.lengths.size; ++i) {
    const int64_t length = std::min(tails.length(i), limit);
    if (kept_lengths) set(kept_lengths, slices.lengths, i, length);
    list.add(tails.start(i), length);
  }
  gather(list, values, kept);
}

void move_slices(SpacedItems values, Slices sources, Slices targets, int64_t limit, int64_t size,
                 void* output) {
  const int64_t count = sources.lengths.size;
  require_size(targets.lengths.size, "the size of output_lengths", count, "that of x_lengths");
  const Tails from(sources, values.size, "x_values"), to(targets, size, "the output");
  Scratch<Placement> list(count);
  for (int64_t i = 0; i < count; ++i) {
    list[i] = {to.start(i), from.start(i) * values.stride,
               std::min(std::min(from.length(i), to.length(i)), limit)};
  }
  place({list.data(), list.data() + count}, values, 0, size, output);
}

}  // namespace fbgemm_cpu

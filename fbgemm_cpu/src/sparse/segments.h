// What the sparse operators are made of: checked offsets, and lists of runs to copy or count along.
#pragma once

#include <algorithm>

#include "fbgemm_cpu/sparse.h"
#include "runtime/dispatch.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {

// Writes where each of `rows` equal parts of `lengths` starts, then the total, which it returns.
int64_t row_offsets(Integers lengths, int64_t rows, const char* name, int64_t* offsets);

// Requires that the sum of the lengths, `total`, fits in the `size` items of `of`.
void require_room(int64_t total, int64_t size, const char* of);

// Requires offsets that are not negative and never fall.
void require_rising(Integers offsets, const char* name);

// Requires that `type`'s elements can hold `value`.
void require_fits(int64_t value, Integers type, const char* what);

// Output items [offsets[i], offsets[i + 1]) come from starts[i] onward, or from 0 without `starts`.
struct Runs {
  const int64_t* starts;
  const int64_t* offsets;
  int64_t count;

  int64_t total() const { return offsets[count]; }
};

// Calls body(run, from, to) for each run's share of output items [begin, end).
template <class Body>
[[gnu::always_inline]] inline void for_each_run(Runs runs, int64_t begin, int64_t end,
                                                Body&& body) {
  int64_t run = std::upper_bound(runs.offsets, runs.offsets + runs.count, begin) - runs.offsets - 1;
  for (; begin < end; ++run) {
    const int64_t stop = std::min(end, runs.offsets[run + 1]);
    body(run, begin, stop);
    begin = stop;
  }
}

// Collects runs, joining those that follow on from each other.
class RunList {
 public:
  explicit RunList(int64_t capacity) : starts_(capacity + 1), offsets_(capacity + 1) {}

  // Has no branch: in real batches, neither emptiness nor adjacency can be predicted.
  void add(int64_t start, int64_t length) {
    starts_[count_] = start;
    offsets_[count_] = total_;
    const int64_t filled = -int64_t(length != 0);
    count_ += (start != next_) & filled;
    next_ ^= (next_ ^ (start + length)) & filled;
    total_ += length;
  }

  Runs finish() {
    offsets_[count_] = total_;
    return {starts_.data(), offsets_.data(), count_};
  }

 private:
  Scratch<int64_t> starts_, offsets_;
  // Not int64_t, which the stores above could alias: that would keep these out of registers.
  long long count_ = 0, total_ = 0, next_ = -1;
};

// Both split the output evenly between threads, however uneven the runs are.
void copy_runs(Runs runs, Items source, void* output);
void count_along_runs(Runs runs, bool is_64_bit, void* output);

// Their halves for output items [begin, end), of which `output` points at the first.
FBGEMM_PER_ISA(void copy_part(Runs runs, int64_t begin, int64_t end, Items source, void* output));
FBGEMM_PER_ISA(void count_part(Runs runs, int64_t begin, int64_t end, bool is_64_bit,
                               void* output));

// Fills `total` bytes, a multiple of `bytes`, with copies of the `bytes` at `from`.
FBGEMM_PER_ISA(void repeat(const void* from, int64_t bytes, int64_t total, void* output));

// Whether an offset after the first is negative, or below the one before it.
FBGEMM_PER_ISA(bool falls_anywhere(Integers offsets));

// Writes the wrapping sum of each of `rows` rows. Returns the OR of all values, sign-extended.
FBGEMM_PER_ISA(uint64_t sum_rows(Integers values, int64_t rows, int64_t columns, int64_t* sums));

// Writes inclusive prefix sums that start from `carry`. Returns whether one overflowed.
FBGEMM_PER_ISA(bool scan_part(Integers values, int64_t carry, void* sums));

// Writes `values + shift` as int32. Returns whether all values fit.
FBGEMM_PER_ISA(bool narrow(Integers values, int32_t shift, int32_t* output));

// sum_segments() for offsets that have been checked.
FBGEMM_PER_ISA(template <class T> void sum_part(Integers offsets, int64_t scale, const T* values,
                                                int64_t size, T* sums));

inline int64_t item_bytes(Integers integers) { return integers.is_64_bit ? 8 : 4; }

inline Integers slice(Integers all, int64_t begin, int64_t size) {
  return {static_cast<const char*>(all.data) + begin * item_bytes(all), size, all.is_64_bit};
}

inline const char* type_name(Integers integers) { return integers.is_64_bit ? "int64" : "int32"; }

}  // namespace fbgemm_cpu

// One thread's share of attention: one head of one sequence.
#pragma once

#include <algorithm>
#include <bit>

#include "fbgemm_cpu/attention.h"
#include "jagged/dense.h"

namespace fbgemm_cpu {

// Threads may split a sequence's queries at multiples of this.
constexpr int64_t kBlockQueries = 64;

// Counts the boundaries up to a time apart. A table by its leading bits leaves a step or so to go.
class TimeBuckets {
 public:
  explicit TimeBuckets(const Attention& attention);

  uint32_t operator()(int64_t query_time, int64_t key_time) const {
    const uint64_t ahead = uint64_t(query_time) - key_time;
    const uint64_t apart = (int64_t(ahead) < 0 ? -ahead : ahead) & INT64_MAX;
    const double exact = int64_t(std::min(apart, kLargestExact - 1) + 1);
    uint32_t bucket = least_[(std::bit_cast<uint64_t>(exact) >> kDroppedBits) - kSlotOfOne];
    bucket += apart >= boundaries_[bucket];
    while (apart >= boundaries_[bucket]) ++bucket;
    return bucket;
  }

 private:
  static constexpr int kDroppedBits = 49, kSlots = 52 * 8 + 1;
  static constexpr uint64_t kLargestExact = uint64_t{1} << 52, kSlotOfOne = 1023 * 8;

  Scratch<uint64_t> boundaries_;  // ends in one that no time reaches
  uint32_t least_[kSlots];
};

struct Sequence {
  View of(const PerHead& all) const {
    return all.first.shifted(head * all.stride).row_range(start, length);
  }

  // For the arrays that have a row for each query, and the bias by pair.
  View by_query(const PerHead& all) const {
    return attention.pools ? all.first.shifted(number * all.stride) : of(all);
  }

  int64_t queries() const { return attention.pools ? inputs.queries.first.rows : length; }

  const Attention& attention;
  const AttentionOperands& inputs;
  const TimeBuckets& buckets;
  int64_t number, head, start, length;
};

// Writes the results of `count` queries, from query `first` on.
FBGEMM_PER_ISA(void attend_sequence(const Sequence&, int64_t first, int64_t count, View output));

// Adds to `bias_sums`: the gradients of the head's bias by position, and then by time.
FBGEMM_PER_ISA(void attend_sequence_backward(const Sequence&, View grad_output,
                                             const AttentionOperands& grads, double* bias_sums,
                                             View pair_grads));

}  // namespace fbgemm_cpu

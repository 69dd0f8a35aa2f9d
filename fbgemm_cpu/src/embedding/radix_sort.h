// A stable sort of 64-bit entries by a range of their bits, on one thread.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "fbgemm_cpu/types.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {

// Two tables of counters of this many bits fit in L1 beside the entries that stream through it.
constexpr int kMaxDigitBits = 11;

struct Digit {
  int shift, bits;

  uint32_t values() const { return 1u << bits; }
  uint32_t operator()(uint64_t entry) const { return entry >> shift & (values() - 1); }
};

inline void count_digits(const uint64_t* entries, int64_t size, Digit digit, uint32_t* counts) {
  std::fill_n(counts, digit.values(), 0);
  for (int64_t i = 0; i < size; ++i) ++counts[digit(entries[i])];
}

// Moves the entries into the order of `digit`. Turns its counts into the ends of its buckets.
template <class Visit>
void distribute(const uint64_t* from, uint64_t* to, int64_t size, Digit digit, uint32_t* counts,
                Visit visit) {
  for (uint32_t value = 0, start = 0; value < digit.values(); ++value) {
    start += std::exchange(counts[value], start);
  }
  const auto move = [&]<int Count>(const uint64_t* first) {
    uint64_t entries[Count];
    uint32_t places[Count];
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) entries[i] = first[i];
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) places[i] = counts[digit(entries[i])]++, visit(entries[i]);
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) to[places[i]] = entries[i];
  };
  // A counter's load waits for the addresses of earlier stores, so those come in fours.
  int64_t i = 0;
  for (; i + 4 <= size; i += 4) move.template operator()<4>(from + i);
  for (; i < size; ++i) move.template operator()<1>(from + i);
}

// Sorts the `size` entries that fill(buffer) writes into `sorted`, by `bits` bits from `shift` up.
// The bits above those must be equal, and the ones below must be in order already.
template <class Fill>
void radix_sort(uint64_t* sorted, int64_t size, int shift, int bits, Fill&& fill) {
  constexpr int kFewEntries = 24;
  if (size <= kFewEntries || bits == 0) {
    fill(sorted);
    if (bits > 0) std::sort(sorted, sorted + size);
    return;
  }
  // More counters than entries would cost more to clear and add up than another pass does.
  const int passes = divide_up(bits, std::min<int>(kMaxDigitBits, std::bit_width(uint64_t(size))));
  const Scratch<uint64_t> spare(size);
  uint64_t* from = passes % 2 ? spare.data() : sorted;
  uint64_t* to = passes % 2 ? sorted : spare.data();
  fill(from);

  const Scratch<uint32_t[1 << kMaxDigitBits]> counters(2);
  Digit digit{shift, int(divide_up(bits, passes))};
  count_digits(from, size, digit, counters[0]);
  for (int pass = 0; pass < passes - 1; ++pass, std::swap(from, to)) {
    bits -= digit.bits;
    const Digit next{digit.shift + digit.bits, int(divide_up(bits, passes - 1 - pass))};
    uint32_t* next_counts = counters[(pass + 1) % 2];
    std::fill_n(next_counts, next.values(), 0);
    distribute(from, to, size, digit, counters[pass % 2],
               [=](uint64_t entry) { ++next_counts[next(entry)]; });
    digit = next;
  }
  distribute(from, to, size, digit, counters[(passes - 1) % 2], [](uint64_t) {});
}

}  // namespace fbgemm_cpu

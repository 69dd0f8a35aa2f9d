// An id costs two cache misses, its bucket's and then its header's. One loop with no branch keeps
// both kinds in flight, and settles the 19 ids in 20 that are the first match in their own bucket.
#include <algorithm>

#include "rowmap/index.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

// With no match this is the last way's, whose header then has another id.
[[gnu::always_inline]] inline uint32_t first_slot(const RowIndex& index, const Bucket& bucket,
                                                  uint32_t ways) {
  const uint32_t slot = bucket.slots[std::countr_zero(ways | 1 << (Bucket::kWays - 1))];
  return std::min<uint32_t>(slot, index.capacity - 1);
}

// Most of the others are the second match, or the first in the next bucket.
int64_t settle(const RowIndex& index, const int64_t* ids, int32_t* slots,
               std::span<const uint32_t> positions) {
  for (const uint32_t i : positions) {
    __builtin_prefetch(&index.buckets[index.after(index.home_of(hash_of_id(ids[i])))]);
  }
  for (const uint32_t i : positions) {
    const uint64_t hash = hash_of_id(ids[i]), home = index.home_of(hash);
    const Bucket &own = index.buckets[home], &next = index.buckets[index.after(home)];
    const uint32_t later = own.ways_with(hash) & (own.ways_with(hash) - 1), mask = -(later != 0);
    slots[i] = (first_slot(index, own, later) & mask) |
               (first_slot(index, next, next.ways_with(hash)) & ~mask);
    __builtin_prefetch(&index.headers[slots[i]]);
  }
  int64_t absent = 0;
  for (const uint32_t i : positions) {
    if (slots[i] != 0 && index.headers[slots[i]].id == ids[i]) continue;
    slots[i] = index.place_of(ids[i], hash_of_id(ids[i])).slot;
    absent += slots[i] == 0;
  }
  return absent;
}

}  // namespace

int64_t find_slots(const RowIndex& given, const int64_t* ids, int64_t count, int32_t* slots) {
  // How far each stage lags the first. A prefetch of a slot that is still being read would stall.
  constexpr int64_t kProbe = 64, kFetch = kProbe + 8, kCompare = kFetch + 64, kIntoL2 = 2;
  const RowIndex index = given;  // a local copy stays in registers
  const Bucket* homes[kFindBlock];
  uint32_t tags[kFindBlock], unsettled[kFindBlock];
  size_t left = 0;
  const auto advance = [&](int64_t lead, auto is_steady) __attribute__((always_inline)) {
    const auto has = [&](int64_t i) { return is_steady || (i >= 0 && i < count); };
    if (const int64_t i = lead; has(i)) {
      const uint64_t hash = hash_of_id(ids[i]);
      tags[i] = hash & 255;
      __builtin_prefetch(homes[i] = &index.buckets[index.home_of(hash)], 0, kIntoL2);
    }
    if (const int64_t i = lead - kProbe; has(i)) {
      slots[i] = first_slot(index, *homes[i], homes[i]->ways_with(tags[i]));
    }
    if (const int64_t i = lead - kFetch; has(i)) {
      __builtin_prefetch(&index.headers[slots[i]], 0, kIntoL2);
    }
    if (const int64_t i = lead - kCompare; has(i)) {
      unsettled[left] = i;
      left += (index.headers[slots[i]].id != ids[i]) | (slots[i] == 0);
    }
  };
  int64_t lead = 0;
  for (; lead < kCompare; ++lead) advance(lead, std::false_type{});
  for (; lead < count; ++lead) advance(lead, std::true_type{});
  for (; lead < count + kCompare; ++lead) advance(lead, std::false_type{});
  return settle(index, ids, slots, {unsettled, left});
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

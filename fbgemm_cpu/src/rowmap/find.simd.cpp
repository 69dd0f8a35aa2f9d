// An id costs two cache misses, its bucket's and then its header's. One loop with no branch keeps
// both kinds in flight, and settles the 19 ids in 20 that are the first match in their own bucket.
#include <algorithm>

#include "rowmap/index.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

// 0 if there is no match.
[[gnu::always_inline]] inline uint32_t first_slot(const RowIndex& index, const Bucket& bucket,
                                                  uint32_t ways) {
  const uint32_t slot = bucket.slots[std::countr_zero(ways | 1 << (Bucket::kWays - 1))];
  return std::min<uint32_t>(slot, index.capacity - 1) & -uint32_t{ways != 0};
}

// Most of the others are the second match, or the first in the next bucket.
template <class KeyAt>
void settle(const RowIndex& index, KeyAt key_at, int32_t* slots,
            std::span<const uint32_t> positions) {
  for (const uint32_t i : positions) {
    __builtin_prefetch(&index.buckets[index.after(index.home_of(key_at(i).hash()))]);
  }
  for (const uint32_t i : positions) {
    const uint64_t hash = key_at(i).hash(), home = index.home_of(hash);
    const Bucket &own = index.buckets[home], &next = index.buckets[index.after(home)];
    const uint32_t later = own.ways_with(hash) & (own.ways_with(hash) - 1), mask = -(later != 0);
    slots[i] =
        first_slot(index, own, later) | (first_slot(index, next, next.ways_with(hash)) & ~mask);
    __builtin_prefetch(&index.headers[slots[i]]);
  }
  for (const uint32_t i : positions) {
    if (slots[i] != 0 && index.headers[slots[i]].id == key_at(i).id) continue;
    slots[i] = index.place_of(key_at(i), key_at(i).hash()).slot;
  }
}

template <class KeyAt>
void find(const RowIndex& given, KeyAt key_at, int64_t count, int32_t* slots) {
  // How far each stage lags the first. A prefetch of a slot that is still being read would stall.
  constexpr int64_t kProbe = 64, kFetch = kProbe + 8, kCompare = kFetch + 64, kIntoL2 = 2;
  const RowIndex index = given;  // a local copy stays in registers
  const Bucket* homes[kFindBlock];
  uint32_t tags[kFindBlock], unsettled[kFindBlock];
  size_t left = 0;
  const auto advance = [&](int64_t lead, auto is_steady) __attribute__((always_inline)) {
    const auto has = [&](int64_t i) { return is_steady || (i >= 0 && i < count); };
    if (const int64_t i = lead; has(i)) {
      const uint64_t hash = key_at(i).hash();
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
      left += (index.headers[slots[i]].id != key_at(i).id) | (slots[i] == 0);
    }
  };
  int64_t lead = 0;
  for (; lead < kCompare; ++lead) advance(lead, std::false_type{});
  for (; lead < count; ++lead) advance(lead, std::true_type{});
  for (; lead < count + kCompare; ++lead) advance(lead, std::false_type{});
  settle(index, key_at, slots, {unsettled, left});
}

}  // namespace

int64_t find_slots(const RowIndex& index, const int64_t* ids, const int16_t* tables, int64_t count,
                   int32_t* slots) {
  const auto shared = [=](int64_t i) { return Key{ids[i], tables[i]}; };
  if (index.table_bytes) {
    find(index, shared, count, slots);
  } else {
    find(index, [=](int64_t i) { return Key{ids[i], 0}; }, count, slots);
  }
  // These tables are too many for their tags to tell them apart.
  for (int64_t i = 0; index.table_bytes == 2 && i < count; ++i) {
    if (slots[i] == 0 || index.table_at(slots[i]) == tables[i]) continue;
    slots[i] = index.place_of(shared(i), shared(i).hash()).slot;
  }
  return std::count(slots, slots + count, 0);
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

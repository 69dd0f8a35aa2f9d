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

// Hashing in a loop of its own vectorizes.
struct Hashed {
  template <class KeyAt>
  Hashed(uint32_t buckets, KeyAt key_at, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t hash = key_at(i).hash();
      homes[i] = (hash >> 32) * buckets >> 32;
      tags[i] = (hash & 255) * Bucket::kEachByte;
    }
  }

  uint32_t homes[kFindBlock], tags[kFindBlock];
};

// Most of the others are the second match, or the first in the next bucket.
void guess_again(const RowIndex& index, const Hashed& hashed, int32_t* slots,
                 std::span<const uint32_t> positions) {
  for (const uint32_t i : positions)
    __builtin_prefetch(&index.buckets[index.after(hashed.homes[i])]);
  for (const uint32_t i : positions) {
    const uint32_t home = hashed.homes[i], tags = hashed.tags[i];
    const Bucket &own = index.buckets[home], &next = index.buckets[index.after(home)];
    const uint32_t later = own.ways_like(tags) & (own.ways_like(tags) - 1), mask = -(later != 0);
    slots[i] =
        first_slot(index, own, later) | (first_slot(index, next, next.ways_like(tags)) & ~mask);
    __builtin_prefetch(&index.headers[slots[i]]);
  }
}

}  // namespace

int64_t find_slots(const RowIndex& given, const int64_t* ids, const int16_t* tables, int64_t count,
                   int32_t* slots) {
  // How far each stage lags the first. A prefetch of a slot that is still being read would stall.
  constexpr int64_t kProbe = 64, kFetch = kProbe + 8, kCompare = kFetch + 64, kIntoL2 = 2;
  const RowIndex index = given;  // a local copy stays in registers
  const auto alone = [=](int64_t i) { return Key{ids[i], 0}; };
  const auto shared = [=](int64_t i) { return Key{ids[i], tables[i]}; };
  const Hashed hashed = index.table_bytes ? Hashed(index.bucket_count, shared, count)
                                          : Hashed(index.bucket_count, alone, count);
  uint32_t unsettled[kFindBlock];
  size_t left = 0;
  const auto is_wrong = [&](int64_t i) {
    return (index.headers[slots[i]].id != ids[i]) | !slots[i];
  };
  const auto advance = [&](int64_t lead, auto is_steady) __attribute__((always_inline)) {
    const auto has = [&](int64_t i) { return is_steady || (i >= 0 && i < count); };
    if (const int64_t i = lead; has(i)) {
      __builtin_prefetch(&index.buckets[hashed.homes[i]], 0, kIntoL2);
    }
    if (const int64_t i = lead - kProbe; has(i)) {
      const Bucket& home = index.buckets[hashed.homes[i]];
      slots[i] = first_slot(index, home, home.ways_like(hashed.tags[i]));
    }
    if (const int64_t i = lead - kFetch; has(i)) {
      __builtin_prefetch(&index.headers[slots[i]], 0, kIntoL2);
    }
    if (const int64_t i = lead - kCompare; has(i)) {
      unsettled[left] = i;
      left += is_wrong(i);
    }
  };
  int64_t lead = 0;
  for (; lead < kCompare; ++lead) advance(lead, std::false_type{});
  for (; lead < count; ++lead) advance(lead, std::true_type{});
  for (; lead < count + kCompare; ++lead) advance(lead, std::false_type{});

  const auto search = [&](int64_t i) {
    const Key key = index.table_bytes ? shared(i) : alone(i);
    slots[i] = index.place_of(key, key.hash()).slot;
  };
  guess_again(index, hashed, slots, {unsettled, left});
  for (const uint32_t i : std::span(unsettled, left)) {
    if (is_wrong(i)) search(i);
  }
  // These tables are too many for their tags to tell them apart.
  for (int64_t i = 0; index.table_bytes == 2 && i < count; ++i) {
    if (slots[i] != 0 && index.table_at(slots[i]) != tables[i]) search(i);
  }
  return std::count(slots, slots + count, 0);
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

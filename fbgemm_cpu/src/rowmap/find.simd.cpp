// Nine ids in ten are the first match in their own bucket. Passes with no branch settle those, each
// prefetching for the next, and leave the others to a full search.
#include <algorithm>

#include "rowmap/index.h"

namespace fbgemm_cpu::FBGEMM_ISA {

int64_t find_slots(const RowIndex& given, const int64_t* ids, int64_t count, int32_t* slots) {
  constexpr int kAhead = 32, kIntoL2 = 2;
  const RowIndex index = given;  // a local copy stays in registers
  uint32_t homes[kFindBlock + kAhead], tags[kFindBlock];
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t hash = hash_of_id(ids[i]);
    homes[i] = index.home_of(hash);
    tags[i] = hash & 255;
  }
  std::fill_n(homes + count, kAhead, 0);
  for (int i = 0; i < kAhead; ++i) __builtin_prefetch(&index.buckets[homes[i]], 0, kIntoL2);

  const uint32_t last_slot = index.capacity - 1;
  for (int64_t i = 0; i < count; ++i) {
    __builtin_prefetch(&index.buckets[homes[i + kAhead]], 0, kIntoL2);
    const Bucket& bucket = index.buckets[homes[i]];
    // With no match this is the last way, whose header then has another id.
    const int way = std::countr_zero(bucket.ways_with(tags[i]) | 1 << (Bucket::kWays - 1));
    const uint32_t slot = std::min(bucket.slots[way], last_slot);
    __builtin_prefetch(&index.headers[slot], 0, kIntoL2);
    slots[i] = slot;
  }

  uint32_t* const unsettled = tags;
  int64_t left = 0;
  for (int64_t i = 0; i < count; ++i) {
    unsettled[left] = i;
    left += (index.headers[slots[i]].id != ids[i]) | (slots[i] == 0);
  }
  for (int64_t n = 0; n < left; ++n) {
    __builtin_prefetch(&index.buckets[index.after(homes[unsettled[n]])], 0, kIntoL2);
  }
  int64_t absent = 0;
  for (int64_t n = 0; n < left; ++n) {
    const int64_t i = unsettled[n];
    slots[i] = index.place_of(ids[i], hash_of_id(ids[i])).slot;
    absent += slots[i] == 0;
  }
  return absent;
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

// The hash index of a row map. It holds a byte of each id's hash beside the slot, and leaves the id
// to the slot's header, which training reads anyway: that is 7 to 11 bytes for a row.
// Scripted modules store it as it is, so neither the hash nor the layout may change.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "fbgemm_cpu/rowmap.h"
#include "runtime/dispatch.h"

namespace fbgemm_cpu {

struct Bucket {
  static constexpr int kWays = 12;
  static constexpr int kMostRows = 9;  // on average: past this, too many overflow

  static constexpr uint32_t kEachByte = 0x01010101;

  // A bit for each way that has this tag.
  [[gnu::always_inline]] uint32_t ways_with(uint8_t tag) const {
    return ways_like(tag * kEachByte);
  }

  // The same for a tag that is in all four bytes.
  [[gnu::always_inline]] uint32_t ways_like(uint32_t tag) const {
#ifdef __SSE2__
    const __m128i all = _mm_loadu_si128(reinterpret_cast<const __m128i*>(this));
    return _mm_movemask_epi8(_mm_cmpeq_epi8(all, _mm_set1_epi32(tag))) & 0xfff;
#else
    uint32_t ways = 0;
    for (int way = 0; way < kWays; ++way) ways |= uint32_t{tags[way] == uint8_t(tag)} << way;
    return ways;
#endif
  }

  uint8_t tags[kWays];  // 0 where a way is empty
  uint32_t passed;  // the ids that found it full, and lie further on: so removal needs no marker
  uint32_t slots[kWays];
};
static_assert(sizeof(Bucket) == RowMap::kBucketBytes);

struct Key {
  // The high half picks a bucket, and the low byte is the tag, which is never 0. An id has another
  // tag in each of the tables from -1 to 126, so among those a tag and an id name the table too.
  [[gnu::always_inline]] uint64_t hash() const {
    uint64_t bits = id;
    bits = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 32) * 0xd6e8feb86659fd93;
    const uint32_t tag = std::max<uint32_t>(uint32_t(bits) >> 24, 1) + (table & 127);
    const uint32_t place = uint32_t(bits >> 32) + table * 0x9e3779b9;
    return uint64_t{place} << 32 | ((tag + (tag >> 8)) & 255);
  }

  int64_t id;
  int16_t table;  // -1 for one that the map cannot have
};

// Whatever the arrays hold, it stays within them, and ends.
struct RowIndex {
  [[gnu::always_inline]] uint64_t home_of(uint64_t hash) const {
    return (hash >> 32) * bucket_count >> 32;
  }
  [[gnu::always_inline]] uint64_t after(uint64_t bucket) const {
    return bucket + 1 < bucket_count ? bucket + 1 : 0;
  }

  [[gnu::always_inline]] int16_t table_at(uint32_t slot) const {
    if (table_bytes == 2) return reinterpret_cast<const int16_t*>(tables)[slot];
    return table_bytes ? tables[slot] : 0;
  }
  [[gnu::always_inline]] int16_t table_named(int64_t number) const {
    return uint64_t(number) < (table_bytes == 2 ? INT16_MAX : INT8_MAX) ? number : -1;
  }

  struct Place {
    uint64_t bucket;
    int way;
    uint32_t slot;  // 0 if the id has no row
  };

  [[gnu::always_inline]] Place place_of(Key key, uint64_t hash) const {
    uint64_t at = home_of(hash);
    for (uint64_t left = bucket_count; left > 0; --left, at = after(at)) {
      const Bucket& bucket = buckets[at];
      for (uint32_t ways = bucket.ways_with(hash); ways; ways &= ways - 1) {
        const int way = std::countr_zero(ways);
        const uint32_t slot = bucket.slots[way];
        if (slot < capacity && headers[slot].id == key.id && table_at(slot) == key.table) {
          return {at, way, slot};
        }
      }
      if (!bucket.passed) break;
    }
    return {};
  }

  Bucket* buckets;
  uint64_t bucket_count;
  RowMap::Header* headers;
  uint64_t capacity;  // the slots that every array has
  uint8_t* tables;
  int table_bytes;  // 0 unless the map is shared
};

// The hardware follows a longer item by itself.
[[gnu::always_inline]] inline void prefetch_item(const uint8_t* item, int64_t bytes) {
  for (int64_t at = 0; at < bytes && at < 512; at += 64) __builtin_prefetch(item + at);
}

// Checks the arrays' sizes.
RowIndex index_of(std::span<RowMap::Array* const> arrays, const RowMap::Array* tables);

// The most ids of one call below: their lists stay in L1, and their headers in L2.
constexpr int64_t kFindBlock = 2048;

// Writes the slots of `count` ids, and returns how many are 0. Only a shared map reads `tables`.
FBGEMM_PER_ISA(int64_t find_slots(const RowIndex& index, const int64_t* ids, const int16_t* tables,
                                  int64_t count, int32_t* slots));

}  // namespace fbgemm_cpu

#include "cache/find.h"

#include <algorithm>
#include <bit>

#include "indexing/hash.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

constexpr int64_t kBlock = 2048, kAhead = 64, kIdsPerCacheLine = 8;

// The first of up to 8 ways that holds `id`, or `ways`. A branch here could not be predicted.
[[gnu::always_inline]] inline int64_t way_of(const int64_t* set, int64_t ways, int64_t id) {
#ifdef FBGEMM_ISA_avx512
  // Only here is a cache line one vector.
  using Line [[gnu::vector_size(64)]] = int64_t;
  using Bytes [[gnu::vector_size(8)]] = int8_t;
  if (ways == kIdsPerCacheLine) {
    Line line;
    __builtin_memcpy(&line, set, sizeof line);
    return std::countr_zero(uint64_t(__builtin_convertvector(line == id, Bytes))) / 8;
  }
#endif
  uint32_t matches = 1;
#pragma GCC unroll 8
  for (int64_t way = ways - 1; way >= 0; --way) matches = 2 * matches + (set[way] == id);
  return __builtin_ctz(matches);
}

// The ids of a block that need a search, and where their sets start.
struct Searches {
  int64_t count;
  int64_t ids[kBlock], firsts[kBlock];
  int32_t positions[kBlock], lines[kBlock];
};

// Looks in `ways` ways from `first_way` for the `count` searches that `open` lists. Keeps those
// that fail in the list, and returns their number.
[[gnu::always_inline]] inline int64_t search_part(const int64_t* held, int64_t first_way,
                                                  int64_t ways, Searches& s, int16_t* open,
                                                  int64_t count) {
  int64_t failed = 0;
  for (int64_t i = -kAhead; i < count; ++i) {
    __builtin_prefetch(held + s.firsts[open[std::min(i + kAhead, count - 1)]] + first_way, 0, 2);
    if (i < 0) continue;
    const int64_t own = open[i], first = s.firsts[own] + first_way;
    const int64_t way = way_of(held + first, ways, s.ids[own]);
    s.lines[own] = (first + way) | -int64_t(way == ways);
    open[failed] = own;
    failed += way == ways;
  }
  return failed;
}

// Reads a set one cache line at a time, and no further than it must. Sets fill from way 0.
void search(const int64_t* held, int64_t ways, Searches& s, int64_t placeholder) {
  int16_t open[kBlock];
  int64_t count = 0, way = 0;
  for (int64_t i = 0; i < s.count; ++i) {
    s.lines[i] = -1;
    open[count] = i;
    count += (s.ids[i] >= 0) & (s.ids[i] != placeholder);
  }
  for (; count && way + kIdsPerCacheLine <= ways; way += kIdsPerCacheLine)
    count = search_part(held, way, kIdsPerCacheLine, s, open, count);
  if (count && way < ways) search_part(held, way, ways - way, s, open, count);
}

// Most lookups repeat a recent id. These tables, which fit in a core's cache, answer those.
constexpr int kRecentBits = 13;
struct Recent {
  int64_t ids[1 << kRecentBits];
  int32_t lines[1 << kRecentBits];
};

int64_t recent_slot(int64_t id) { return uint64_t(id) * 0x9e3779b97f4a7c15 >> (64 - kRecentBits); }

}  // namespace

void find_and_stamp(const CacheDirectory& directory, std::span<const int64_t> ids,
                    int64_t placeholder, int32_t* lines, int64_t* stamps, int64_t now) {
  const Modulus set_of(directory.sets);
  const int64_t ways = directory.ways;
  // A thread's stack may be too small for these.
  const Scratch<Searches> room_for_searches(1);
  const Scratch<Recent> room_for_recent(1);
  Searches& searches = room_for_searches[0];
  Recent& recent = room_for_recent[0];
  std::ranges::fill(recent.ids, -1);
  std::ranges::fill(recent.lines, -1);
  for (int64_t begin = 0; begin < std::ssize(ids); begin += kBlock) {
    int64_t count = 0;
    for (int64_t i = begin, end = std::min<int64_t>(begin + kBlock, std::ssize(ids)); i < end;
         ++i) {
      const int64_t id = ids[i], slot = recent_slot(id);
      searches.ids[count] = id;
      searches.positions[count] = i - begin;
      lines[i] = recent.lines[slot];
      count += recent.ids[slot] != id;
    }
    searches.count = count;
    for (int64_t i = 0; i < count; ++i)
      searches.firsts[i] = set_of(avalanche(uint64_t(searches.ids[i]))) * ways;
    search(directory.ids, ways, searches, placeholder);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t slot = recent_slot(searches.ids[i]), line = searches.lines[i];
      const int64_t coming = std::max(searches.lines[std::min(i + kAhead, count - 1)], 0);
      if (stamps) __builtin_prefetch(stamps + coming, 0, 2);
      lines[begin + searches.positions[i]] = line;
      recent.ids[slot] = searches.ids[i];
      recent.lines[slot] = line;
      if (stamps && line >= 0) __atomic_store_n(stamps + line, now, __ATOMIC_RELAXED);
    }
  }
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

// A count-min sketch (Cormode and Muthukrishnan) that raises only the least of an id's counters.
// All four lie in one cache line.
#include <algorithm>

#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/rowmap.h"
#include "indexing/hash.h"

namespace fbgemm_cpu {

void count_sightings(std::span<uint8_t> sketch, std::span<const int64_t> ids, uint8_t* sightings) {
  constexpr size_t kLine = 64, kCounters = 4, kPart = kLine / kCounters, kAhead = 16;
  const uint64_t lines = sketch.size() / kLine;
  require(lines >= 1 && lines <= INT32_MAX, "a sketch has 1 to 2^31 - 1 lines, not ", lines);
  const auto line_of = [&](uint64_t hash) { return &sketch[((hash >> 32) * lines >> 32) * kLine]; };
  for (size_t i = 0; i < ids.size(); ++i) {
    __builtin_prefetch(line_of(avalanche(uint64_t(ids[std::min(i + kAhead, ids.size() - 1)]))), 1);
    const uint64_t hash = avalanche(uint64_t(ids[i]));
    uint8_t *line = line_of(hash), *counters[kCounters], least = UINT8_MAX, empty = 0;
    for (size_t c = 0; c < kLine; ++c) empty += line[c] == 0;
    // With half of them taken, one new id in 16 would pass for a known one.
    if (empty < kLine / 2) std::for_each(line, line + kLine, [](uint8_t& n) { n /= 2; });
    for (size_t c = 0; c < kCounters; ++c) {
      counters[c] = line + c * kPart + (hash >> 4 * c) % kPart;
      least = std::min(least, *counters[c]);
    }
    sightings[i] = least + (least < UINT8_MAX);
    for (uint8_t* counter : counters) *counter = std::max(*counter, sightings[i]);
  }
}

}  // namespace fbgemm_cpu

// Loops that do nothing but touch memory or multiply, to measure what this machine can do at best.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/dispatch.h"

namespace fbgemm_cpu {

struct Region {
  uint8_t* data;
  int64_t bytes;
};

enum class Touch {
  read,     // one byte of each cache line
  rewrite,  // the same byte, which is then stored back
  fill,     // whole lines, with zeros
  stream,   // the same, past the cache
};

// Each counts regions, and is off if 0.
struct Prefetching {
  int distance;  // how far ahead a region is asked for
  int second;    // and asked for again
  int burst;     // how many first lines are asked for at once, further ahead still
};

// Touches the regions in order on all threads.
void touch_regions(std::span<const Region> regions, Touch touch, Prefetching ahead);

// Makes about `count` multiply-adds in registers, shared among all threads: of floats, or with the
// 16-bit instructions that exact products of bytes need where there is no dot product.
void multiply_in_registers(int64_t count, bool of_integers);

FBGEMM_PER_ISA(void touch_part(std::span<const Region> regions, int64_t begin, int64_t end,
                               Touch touch, Prefetching ahead));
FBGEMM_PER_ISA(float multiply_part(int64_t count, float factor));
FBGEMM_PER_ISA(uint32_t multiply_integers_part(int64_t count, uint32_t factor));

}  // namespace fbgemm_cpu

// Copying with gaps: what padding, unpadding and slicing have in common.
#pragma once

#include "fbgemm_cpu/jagged.h"
#include "runtime/dispatch.h"

namespace fbgemm_cpu {

constexpr int64_t kLineBytes = 64;

// `count` items go from byte `source` onward to item `target` onward.
struct Placement {
  int64_t target, source, count;
};

// Fills `size` items of output from placements that rise and do not overlap, and with `padding`
// between them. Threads split the output evenly, however uneven the placements are.
void place(std::span<const Placement> placements, SpacedItems source, uint64_t padding,
           int64_t size, void* output, const Finish& finish = {});

// Its half for output items [begin, end).
FBGEMM_PER_ISA(void place_part(std::span<const Placement> placements, SpacedItems source,
                               uint64_t padding, int64_t begin, int64_t end, bool streamed,
                               void* output));

// The longest row of pad_short_rows().
constexpr int64_t kShortRowBytes = 192;

// Writes rows that each hold the joined items from starts[i] up to starts[i + 1], cut or padded.
// It has no branch on their lengths.
FBGEMM_PER_ISA(void pad_short_rows(const int64_t* starts, int64_t rows, SpacedItems source,
                                   int64_t row_bytes, uint64_t padding, void* output));

// Requires offsets that never fall and lie within the `size` items of `of`.
void require_offsets(NamedIntegers offsets, int64_t size, const char* of);

}  // namespace fbgemm_cpu

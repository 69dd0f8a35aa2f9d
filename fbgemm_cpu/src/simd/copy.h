// Copies that are too short to pay for a call to memcpy.
#pragma once

#include <cstdint>
#include <cstring>

namespace fbgemm_cpu::FBGEMM_ISA {

// `bytes` is at least `Chunk`, and at most twice that unless a chunk is a cache line.
template <int64_t Chunk>
[[gnu::always_inline]] inline void copy_in_chunks(char* to, const char* from, int64_t bytes) {
  constexpr bool kRepeats = Chunk == 64;
  int64_t done = 0;
  do {
    std::memcpy(to + done, from + done, Chunk);
    asm("" : "+r"(done));  // keeps the loop from becoming a call to memcpy
  } while (kRepeats && (done += Chunk) < bytes - Chunk);
  if (bytes > Chunk) std::memcpy(to + bytes - Chunk, from + bytes - Chunk, Chunk);
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

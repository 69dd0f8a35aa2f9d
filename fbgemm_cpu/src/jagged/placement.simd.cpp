#include "jagged/placement.h"

#include <algorithm>

#include "fbgemm_cpu/strided.h"
#include "simd/copy.h"
#include "simd/vector.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

// Short stretches are written in whole blocks, and what follows overwrites the excess: a loop that
// ended at the exact length would be mispredicted each time.
constexpr int64_t kBlockBytes = 128;
constexpr int64_t kLongBytes = 2048;
constexpr int64_t kPrefetchBytes = 1024;

FBGEMM_INLINE Floats repeated(uint64_t padding) {
  using Pattern = uint64_t __attribute__((vector_size(sizeof(Floats))));
  return Floats(Pattern{} + padding);
}

FBGEMM_INLINE void copy_exactly(char* to, const char* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

FBGEMM_INLINE void fill_exactly(char* to, uint64_t padding, int64_t bytes) {
  for (; bytes > 0; to += 8, bytes -= 8) write_bytes(to, padding, std::min<int64_t>(bytes, 8));
}

// Writes through the cache. `room` is how many bytes may be touched.
struct Cached {
  FBGEMM_INLINE static void copy(char* to, const char* from, int64_t bytes, int64_t room) {
    if (bytes > kLongBytes || bytes + kBlockBytes > room) return copy_exactly(to, from, bytes);
    int64_t done = 0;
    do {
      for (size_t i = 0; i < kBlockBytes; i += sizeof(Words)) {
        write(to + done + i, read<Words>(from + done + i));
      }
    } while ((done += kBlockBytes) < bytes);
  }

  FBGEMM_INLINE static void fill(char* to, uint64_t padding, int64_t bytes, int64_t room) {
    if (bytes > kLongBytes && padding == std::rotl(padding, 8)) {
      std::memset(to, padding, bytes);
      return;
    }
    const int64_t blocks_end = std::min(bytes, room - kBlockBytes);
    int64_t done = 0;
    for (; done < blocks_end; done += kBlockBytes) {
      for (size_t i = 0; i < kBlockBytes; i += sizeof(Floats)) {
        write(to + done + i, repeated(padding));
      }
    }
    fill_exactly(to + done, padding, bytes - done);
  }
};

// Writes whole lines past the cache.
struct Streamed {
  // Calls vector(at) for the vectors of the whole lines, and part(at, size) for both ends.
  template <class Vector, class Part>
  FBGEMM_INLINE static void each(char* to, int64_t bytes, Vector vector, Part part) {
    int64_t at = std::min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(to) % kLineBytes);
    part(0, at);
    for (; at + kLineBytes <= bytes; at += kLineBytes) {
      for (size_t i = 0; i < kLineBytes; i += sizeof(Floats)) {
        stream(reinterpret_cast<float*>(to + at + i), vector(at + i));
      }
    }
    part(at, bytes - at);
  }

  FBGEMM_INLINE static void copy(char* to, const char* from, int64_t bytes, int64_t) {
    const auto vector = [=](int64_t at) {
      __builtin_prefetch(from + at + kPrefetchBytes);
      return read<Floats>(from + at);
    };
    each(to, bytes, vector,
         [=](int64_t at, int64_t size) { copy_exactly(to + at, from + at, size); });
  }

  FBGEMM_INLINE static void fill(char* to, uint64_t padding, int64_t bytes, int64_t) {
    each(
        to, bytes, [=](int64_t) { return repeated(padding); },
        [=](int64_t at, int64_t size) { fill_exactly(to + at, padding, size); });
  }
};

// Copies items of at least `Chunk` bytes in whole chunks, the last overlapping the one before it.
template <int Chunk>
void copy_apart(char* to, const char* from, int64_t count, int64_t bytes, int64_t stride) {
  for (; count > 0; --count, from += stride, to += bytes) {
    if (Chunk == kLineBytes) {
      for (int64_t at = 0; at < std::min(bytes, kPrefetchBytes); at += Chunk)
        __builtin_prefetch(from + 8 * stride + at);
    }
    copy_in_chunks<Chunk>(to, from, bytes);
  }
}

constexpr decltype(&copy_apart<1>) kByItem[] = {
    copy_apart<1>,  copy_apart<2>,  copy_apart<4>,         copy_apart<8>,
    copy_apart<16>, copy_apart<32>, copy_apart<kLineBytes>};

template <class Writer>
void place_with(std::span<const Placement> placements, SpacedItems source, uint64_t padding,
                int64_t begin, int64_t end, char* out) {
  const int64_t bytes = source.item_bytes;
  const auto* in = static_cast<const char*>(source.data);
  auto next = std::partition_point(placements.begin(), placements.end(),
                                   [&](Placement p) { return p.target + p.count <= begin; });
  for (; next != placements.end() && next->target < end; ++next) {
    const Placement placement = *next;
    const int64_t first = std::max(begin, placement.target);
    const int64_t stop = std::min(end, placement.target + placement.count);
    const int64_t start = placement.source + (first - placement.target) * source.stride;
    Writer::fill(out + begin * bytes, padding, (first - begin) * bytes, (end - begin) * bytes);
    if (source.are_joined()) [[likely]] {
      Writer::copy(out + first * bytes, in + start, (stop - first) * bytes,
                   std::min((end - first) * bytes, source.extent - start));
    } else if (source.strided) {
      source.strided->gather(in + start, stop - first, bytes, bytes, out + first * bytes, bytes);
    } else {
      kByItem[std::bit_width<uint64_t>(std::min(bytes, kLineBytes)) - 1](
          out + first * bytes, in + start, stop - first, bytes, source.stride);
    }
    begin = stop;
  }
  Writer::fill(out + begin * bytes, padding, (end - begin) * bytes, (end - begin) * bytes);
}

}  // namespace

void place_part(std::span<const Placement> placements, SpacedItems source, uint64_t padding,
                int64_t begin, int64_t end, bool streamed, void* output) {
  const auto kernel = streamed ? place_with<Streamed> : place_with<Cached>;
  kernel(placements, source, padding, begin, end, static_cast<char*>(output));
  if (streamed) finish_streams();
}

void pad_short_rows(const int64_t* starts, int64_t rows, SpacedItems source, int64_t row_bytes,
                    uint64_t padding, void* output) {
  using Bytes = int8_t __attribute__((vector_size(sizeof(Floats))));
  const Bytes places = Bytes(lane_numbers() * 0x04040404 + 0x03020100);
  const int64_t span = divide_up(row_bytes, sizeof(Bytes)) * sizeof(Bytes);
  char *to = static_cast<char*>(output), *const end = to + rows * row_bytes;
  for (; to < end; to += row_bytes, ++starts) {
    const int64_t start = starts[0] * source.item_bytes;
    const int64_t kept = std::min(starts[1] * source.item_bytes - start, row_bytes);
    const char* from = static_cast<const char*>(source.data) + start;
    if (span > std::min(end - to, source.extent - start)) [[unlikely]] {
      copy_exactly(to, from, kept);
      fill_exactly(to + kept, padding, row_bytes - kept);
      continue;
    }
    // Both sides move down by 128, as only signed bytes can be compared.
    const Bytes limit = Bytes{} + int8_t(kept - 128);
    Bytes own = places + int8_t(-128);
    for (int64_t at = 0; at < span; at += sizeof(Bytes), own += int8_t(sizeof(Bytes))) {
      write(to + at, own < limit ? read<Bytes>(from + at) : Bytes(repeated(padding)));
    }
  }
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

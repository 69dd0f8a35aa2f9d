#include "runtime/probes.h"

#include <algorithm>

#include "simd/vector.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

constexpr int kLine = 64;

// Calls body(byte) on one of the region's bytes in each cache line that it covers.
template <class Body>
FBGEMM_INLINE void for_each_line(Region region, Body&& body) {
  uint8_t* const last = region.data + region.bytes - 1;
  for (uint8_t* at = region.data; at < last; at += kLine) body(at);
  // Decided by a branch, the last line would cost a misprediction for rows at odd addresses.
  if ((reinterpret_cast<uintptr_t>(region.data) | region.bytes) % kLine) body(last);
}

template <class Body>
FBGEMM_INLINE void for_each_region(std::span<const Region> regions, int64_t begin, int64_t end,
                                   Prefetching ahead, Body&& body) {
  const auto region = [=](int64_t i) { return regions[std::min<int64_t>(i, regions.size() - 1)]; };
  const auto prefetch = [](uint8_t* at) FBGEMM_INLINE_LAMBDA { __builtin_prefetch(at, 0, 2); };
  for (int64_t i = begin, asked = begin; i < end; ++i) {
    if (i == asked) {
      for (; asked < i + ahead.burst; ++asked) prefetch(region(asked + ahead.distance).data);
    }
    if (ahead.distance > 0) for_each_line(region(i + ahead.distance), prefetch);
    if (ahead.second > 0) for_each_line(region(i + ahead.second), prefetch);
    body(regions[i]);
  }
}

}  // namespace

void touch_part(std::span<const Region> regions, int64_t begin, int64_t end, Touch touch,
                Prefetching ahead) {
  if (touch == Touch::read) {
    return for_each_region(regions, begin, end, ahead, [](Region region) {
      for_each_line(region, [](volatile uint8_t* at) { [[maybe_unused]] uint8_t value = *at; });
    });
  }
  if (touch == Touch::rewrite) {
    return for_each_region(regions, begin, end, ahead, [](Region region) {
      for_each_line(region, [](volatile uint8_t* at) { *at = uint8_t{*at}; });
    });
  }
  for_each_region(regions, begin, end, {}, [touch](Region region) {
    const bool streams =
        touch == Touch::stream && reinterpret_cast<uintptr_t>(region.data) % kLine == 0;
    float* floats = reinterpret_cast<float*>(region.data);
    for (int64_t i = 0; i + kLanes <= region.bytes / 4; i += kLanes) {
      streams ? stream(floats + i, Floats{}) : store(floats + i, Floats{});
    }
  });
  finish_streams();
}

float multiply_part(int64_t count, float factor) {
  // Enough independent chains to fill two units of latency five.
  constexpr int kChains = 10;
  Floats sums[kChains];
  for (int i = 0; i < kChains; ++i) sums[i] = splat(factor * i);
  for (; count > 0; count -= kChains * kLanes) {
#pragma GCC unroll 10
    for (Floats& sum : sums) sum = multiply_add(sum, splat(factor), splat(factor));
  }
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  return sum_of(sums[0]);
}

uint32_t multiply_integers_part(int64_t count, uint32_t factor) {
  using Pairs = uint16_t __attribute__((vector_size(sizeof(Words))));
  constexpr int kChains = 6;  // as many as there are registers for
  const Pairs left = Pairs(Words{} + factor), right = Pairs(lane_numbers());
  Words products[kChains], sums[kChains] = {};
  for (int i = 0; i < kChains; ++i) products[i] = lane_numbers() + i;
  // The mix of Winograd's inner product: a multiplication and three additions for four products.
  for (; count > 0; count -= kChains * 4 * kLanes) {
#pragma GCC unroll 6
    for (int i = 0; i < kChains; ++i) {
      sums[i] += products[i] = Words((Pairs(products[i]) + left) * (Pairs(products[i]) + right));
    }
  }
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  for (int lane = 1; lane < kLanes; ++lane) sums[0][0] += sums[0][lane];
  return sums[0][0];
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

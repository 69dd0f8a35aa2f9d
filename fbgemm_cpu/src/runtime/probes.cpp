#include "runtime/probes.h"

#include "runtime/parallel.h"

namespace fbgemm_cpu {

void touch_regions(std::span<const Region> regions, Touch touch, Prefetching ahead) {
  if (regions.empty()) return;
  parallel_ranges(regions.size(), regions[0].bytes, [&](int64_t begin, int64_t end) {
    FBGEMM_DISPATCH(touch_part)(regions, begin, end, touch, ahead);
  });
}

void multiply_in_registers(int64_t count, bool of_integers) {
  parallel_ranges(count, 1, [=](int64_t begin, int64_t end) {
    if (of_integers) return void(FBGEMM_DISPATCH(multiply_integers_part)(end - begin, 3));
    FBGEMM_DISPATCH(multiply_part)(end - begin, 0.5f);
  });
}

}  // namespace fbgemm_cpu

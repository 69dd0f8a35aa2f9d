// Quantizers are compiled for FP32 alone. 16-bit input reaches them through a small buffer.
#pragma once

#include "quantize/elementwise.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {

// Calls body(values, begin, end) in parallel on ranges of items that cover [0, items).
// Item i has at most `width` values, which start at element start_of(i) and end at the next item's.
template <class Start, class Body>
void parallel_widened(const void* input, FloatType type, int64_t items, int64_t width,
                      Start start_of, Body body) {
  parallel_ranges(items, (size_of(type) + 1) * width, [&](int64_t begin, int64_t end) {
    if (type == FloatType::fp32) {
      return body(static_cast<const float*>(input) + start_of(begin), begin, end);
    }
    const int64_t step = divide_up(4096, std::max<int64_t>(width, 1));
    const Scratch<float> buffer(step * width);
    for (int64_t first = begin; first < end; first += step) {
      const int64_t last = std::min(end, first + step), start = start_of(first);
      FBGEMM_DISPATCH(widen)(static_cast<const char*>(input) + start * size_of(type), type,
                             start_of(last) - start, buffer.data());
      body(buffer.data(), first, last);
    }
  });
}

}  // namespace fbgemm_cpu

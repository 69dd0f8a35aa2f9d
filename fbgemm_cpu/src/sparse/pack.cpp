#include "fbgemm_cpu/batching.h"
#include "jagged/placement.h"
#include "runtime/parallel.h"
#include "sparse/segments.h"

namespace fbgemm_cpu {

void pack_segments(Integers lengths, SpacedItems values, int64_t width, uint64_t padding,
                   void* packed, bool* present) {
  const Scratch<int64_t> starts(lengths.size + 1);
  require_room(row_offsets(lengths, lengths.size, "lengths", starts.data()), values.size, "t_in");
  for (int64_t i = 0; present && i < lengths.size; ++i) {
    const int64_t kept = std::min(lengths[i], width);
    std::fill_n(std::fill_n(present + i * width, kept, true), width - kept, false);
  }
  if (lengths.size == 0) return;
  const int64_t bytes = width * values.item_bytes;
  if (bytes <= kShortRowBytes && values.are_joined()) {
    return parallel_ranges(lengths.size, bytes, [&](int64_t begin, int64_t end) {
      FBGEMM_DISPATCH(pad_short_rows)(&starts[begin], end - begin, values, bytes, padding,
                                      static_cast<char*>(packed) + begin * bytes);
    });
  }
  const Scratch<Placement> list(lengths.size);
  for (int64_t i = 0; i < lengths.size; ++i) {
    list[i] = {i * width, starts[i] * values.stride, std::min(lengths[i], width)};
  }
  place({list.data(), size_t(lengths.size)}, values, padding, lengths.size * width, packed);
}

void unpack_segments(Integers lengths, SpacedItems packed, int64_t width, int64_t size,
                     void* values, std::optional<int64_t> segment_stride) {
  const Scratch<int64_t> starts(lengths.size + 1);
  require_room(row_offsets(lengths, lengths.size, "lengths", starts.data()), size, "total_length");
  const int64_t stride = segment_stride.value_or(width * packed.stride);
  const Scratch<Placement> list(lengths.size);
  for (int64_t i = 0; i < lengths.size; ++i) {
    list[i] = {starts[i], i * stride, std::min(lengths[i], width)};
  }
  place({list.data(), size_t(lengths.size)}, packed, 0, size, values);
}

}  // namespace fbgemm_cpu

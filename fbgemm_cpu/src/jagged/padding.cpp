#include <string>

#include "fbgemm_cpu/error.h"
#include "jagged/placement.h"
#include "jagged/ranges.h"
#include "runtime/parallel.h"
#include "runtime/system.h"
#include "sparse/segments.h"

namespace fbgemm_cpu {
namespace {

constexpr size_t kMostLevels = 64;

// What a placement costs beyond its bytes, counted as bytes.
constexpr int64_t kPlacementBytes = 64;

// A part of the output of this size is still in the L1 cache when it has been written.
constexpr int64_t kFinishedBytes = 8 << 10;

// Ordinary stores read each line before they overwrite it, which costs where the output is too
// large for the cache. Pages that were never touched are the exception: the system zeroes them on
// the first write, and that leaves them cached.
bool pays_to_stream(void* output, int64_t size, int64_t item_bytes, int64_t placements) {
  constexpr int64_t kLargeBytes = 8 << 20, kLongPlacementBytes = 2048;
  const int64_t bytes = size * item_bytes;
  const bool whole_lines = item_bytes % kLineBytes == 0 || bytes > kLongPlacementBytes * placements;
  return bytes >= kLargeBytes && whole_lines && active_isa() != Isa::portable &&
         is_resident(static_cast<char*>(output) + bytes / 2);
}

void check_shape(const JaggedShape& shape, int64_t size, const char* of) {
  const size_t levels = shape.offsets.size();
  require(levels >= 1 && levels <= kMostLevels, shape.name, " must hold 1 to ", kMostLevels,
          " tensors, not ", levels);
  if (levels == 1) return require_offsets({shape.offsets[0], shape.name}, size, of);
  std::string holder = of;
  for (size_t level = levels; level-- > 0;) {
    const std::string name = std::string(shape.name) + "[" + std::to_string(level) + "]";
    require_offsets({shape.offsets[level], name.c_str()}, size, holder.c_str());
    size = segment_count(shape.offsets[level]);
    holder = name;
  }
}

// Lists, from `next` on, the innermost segments below `count` segments of one level. The first of
// those is number `first`, and has its place in the padded array at `origin`. Returns the list's
// end.
template <bool ToPadded>
Placement* list_placements(const JaggedShape& shape, const int64_t* steps, int64_t stride,
                           size_t level, int64_t first, int64_t count, int64_t origin,
                           Placement* next) {
  const Integers offsets = shape.offsets[level];
  const int64_t limit = shape.max_lengths[level];
  const bool innermost = level + 1 == shape.offsets.size();
  for (int64_t i = 0; i < count; ++i) {
    const int64_t start = offsets[first + i], place = origin + i * steps[level];
    const int64_t length = std::min(offsets[first + i + 1] - start, limit);
    if (innermost) {
      *next++ =
          ToPadded ? Placement{place, start * stride, length} : Placement{start, place, length};
    } else {
      next = list_placements<ToPadded>(shape, steps, stride, level + 1, start, length, place, next);
    }
  }
  return next;
}

template <bool ToPadded>
void convert(SpacedItems source, const JaggedShape& shape, uint64_t padding, int64_t size,
             void* output, const Finish& finish = {}) {
  if (size == 0 || source.item_bytes == 0) return;
  // Places count items in an output, and bytes in an input.
  int64_t steps[kMostLevels];
  uint64_t step = ToPadded ? 1 : source.stride;
  for (size_t level = shape.offsets.size(); level-- > 0;) {
    step *= shape.max_lengths[level];
    steps[level] = ToPadded || shape.strides.empty() ? step : shape.strides[level];
  }
  Scratch<Placement> list(segment_count(shape.offsets.back()));
  const Placement* end = list_placements<ToPadded>(shape, steps, source.stride, 0, 0,
                                                   segment_count(shape.offsets[0]), 0, list.data());
  place({list.data(), end}, source, padding, size, output, finish);
}

}  // namespace

void require_offsets(NamedIntegers offsets, int64_t size, const char* of) {
  if (offsets.size == 0) return;
  require_rising(offsets, offsets.name);
  const int64_t last = offsets[offsets.size - 1];
  require(last <= size, offsets.name, " ends at ", last, ", but ", of, " holds only ", size);
}

void place(std::span<const Placement> placements, SpacedItems source, uint64_t padding,
           int64_t size, void* output, const Finish& finish) {
  if (size == 0 || source.item_bytes == 0) return;
  const auto kernel = FBGEMM_DISPATCH(place_part);
  const int64_t bytes = source.item_bytes, count = std::ssize(placements);
  const bool streamed =
      !finish && source.are_joined() && pays_to_stream(output, size, bytes, count);
  const int64_t step = finish ? divide_up(kFinishedBytes, bytes) : size;
  parallel_ranges(size, bytes + kPlacementBytes * count / size, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += step) {
      const int64_t stop = std::min(end, begin + step);
      kernel(placements, source, padding, begin, stop, streamed, output);
      if (finish) finish(begin, stop);
    }
  });
}

void jagged_to_padded(SpacedItems values, JaggedShape shape, uint64_t padding, void* padded) {
  check_shape(shape, values.size, "values");
  int64_t size = segment_count(shape.offsets[0]);
  for (const int64_t limit : shape.max_lengths) size *= limit;
  convert<true>(values, shape, padding, size, padded);
}

void jagged_to_padded(SpacedItems values, Integers lengths, int64_t max_length, uint64_t padding,
                      void* padded) {
  Scratch<int64_t> offsets(lengths.size + 1);
  checked_offsets({lengths, "lengths"}, values.size, "values", offsets.data());
  const Integers level = {offsets.data(), lengths.size + 1};
  jagged_to_padded(values, {{&level, 1}, {&max_length, 1}, "offsets"}, padding, padded);
}

void padded_to_jagged(SpacedItems padded, JaggedShape shape, std::optional<int64_t> size,
                      const Allocate<>& values, const Finish& finish) {
  require_not_negative(size.value_or(0), "total_L");
  check_shape(shape, size.value_or(INT64_MAX), "total_L");
  const Integers innermost = shape.offsets.back();
  const int64_t rows = size.value_or(innermost.size > 0 ? innermost[innermost.size - 1] : 0);
  convert<false>(padded, shape, 0, rows, values(rows), finish);
}

}  // namespace fbgemm_cpu

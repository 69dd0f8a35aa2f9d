#include "jagged/dense.h"
#include "jagged/ranges.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

template <class T>
void combine_numbers(const void* x, int64_t count, bool multiplies, void* results) {
  const T* in = static_cast<const T*>(x);
  T* out = static_cast<T*>(results);
  for (int64_t i = 0; i < count; ++i) out[i] = multiplies ? in[i] * out[i] : in[i] + out[i];
}

// The loop for a type that has no vectorized one, or else null.
auto loop_for(NumberType type) {
  return type == NumberType::fp64    ? combine_numbers<double>
         : type == NumberType::int32 ? combine_numbers<uint32_t>
         : type == NumberType::int64 ? combine_numbers<uint64_t>
                                     : nullptr;
}

// Calls body(input, count, output) on runs of elements, for a contiguous `to`.
template <class Body>
void for_each_run(const View& given, const View& to, Body body) {
  const Staged from(given, true);
  from.load();
  if (from.row_stride == from.columns) return body(from.data, from.rows * from.columns, to.data);
  for (int64_t i = 0; i < from.rows; ++i) {
    body(from.row_range(i, 1).data, from.columns, to.row_range(i, 1).data);
  }
}

}  // namespace

void add_ranges(View values, Integers starts, Integers lengths, View output) {
  require_size(lengths.size, "the number of lengths", starts.size, "the number of starts");
  Scratch<int64_t> offsets(lengths.size + 1);
  const int64_t rows = checked_offsets({lengths, "lengths"}, values.rows, "values", offsets.data());
  require_size(rows, "the sum of lengths", values.rows, "the rows of values");
  for (int64_t i = 0; i < starts.size; ++i) {
    require_range(starts[i], lengths[i], "starts and lengths", output.rows, "the output");
  }
  if (output.rows == 0 || output.columns == 0) return;
  const auto add_floats = FBGEMM_DISPATCH(add_floats);
  const auto loop = loop_for(values.type);
  const auto add = [&](const void* terms, int64_t count, void* sums) {
    if (loop) return loop(terms, count, false, sums);
    add_floats(terms, static_cast<FloatType>(values.type), count, static_cast<float*>(sums));
  };
  // Each part of the output reads all the ranges and adds, in their order, what falls within it.
  // Where ranges are long, that is cheap enough for parts that fit in the L2 cache.
  constexpr int64_t kPartBytes = 256 << 10, kBytesPerRangeRead = 512;
  const int64_t bytes = (rows + output.rows) * output.columns * size_of(output.type);
  const int threads = bytes < 2 * kTaskBytes ? 1 : thread_count();
  const int64_t affordable = bytes / kBytesPerRangeRead / (starts.size + 1);
  const int64_t parts = std::max<int64_t>(threads, std::min(bytes / 2 / kPartBytes, affordable));
  const int64_t step = divide_up(output.rows, parts);
  parallel_tasks(divide_up(output.rows, step), threads, [&](int64_t part) {
    const int64_t begin = part * step, end = std::min(output.rows, begin + step);
    const Staged sums(output.row_range(begin, end - begin));
    zero(sums);
    for (int64_t i = 0; i < starts.size; ++i) {
      const int64_t start = starts[i], first = std::max(start, begin);
      const int64_t count = std::min(start + (offsets[i + 1] - offsets[i]), end) - first;
      if (count <= 0) continue;
      for_each_run(values.row_range(offsets[i] + (first - start), count),
                   sums.row_range(first - begin, count), add);
    }
    sums.store();
  });
}

void combine_with_padded(View x, SpacedItems padded, JaggedShape shape, bool multiplies,
                         View output) {
  const auto combine_floats = FBGEMM_DISPATCH(combine_floats);
  const auto loop = loop_for(x.type);
  const auto combine = [&](const void* in, int64_t count, void* out) {
    if (loop) return loop(in, count, multiplies, out);
    combine_floats(in, static_cast<FloatType>(x.type), count, multiplies, out);
  };
  const auto finish = [&](int64_t begin, int64_t end) {
    for_each_run(x.row_range(begin, end - begin), output.row_range(begin, end - begin), combine);
  };
  padded_to_jagged(padded, shape, x.rows, [&](int64_t) { return output.data; }, std::ref(finish));
}

}  // namespace fbgemm_cpu

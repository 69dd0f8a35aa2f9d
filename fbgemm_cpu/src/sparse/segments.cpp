#include "sparse/segments.h"

#include <atomic>

#include "fbgemm_cpu/error.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

// Fewer than 2^32 lengths, each in [0, 2^31), cannot overflow. Only others need a second look.
void check_lengths(Integers lengths, uint64_t bits, const char* name) {
  if (bits >> 31 == 0 && lengths.size >> 32 == 0) return;
  for (int64_t i = 0, total = 0; i < lengths.size; ++i) {
    require(lengths[i] >= 0, name, "[", i, "] is ", lengths[i], ", but must not be negative");
    require(!__builtin_add_overflow(total, lengths[i], &total), "the sum of ", name, " exceeds ",
            INT64_MAX);
  }
}

// What a run costs beyond its bytes, counted as bytes.
constexpr int64_t kRunBytes = 64;

template <class Body>
void parallel_parts(Runs runs, int64_t item_bytes, const Body& body) {
  if (runs.total() == 0 || item_bytes == 0) return;
  parallel_ranges(runs.total(), item_bytes + kRunBytes * runs.count / runs.total(), body);
}

void gather_part(Runs runs, int64_t begin, int64_t end, Items source, void* output) {
  constexpr int64_t kRunsAhead = 6, kLinesAhead = 32;
  const int64_t bytes = source.item_bytes,
                apart = source.strided->row_stride(1).value_or(0) * bytes;
  for_each_run(runs, begin, end, [&](int64_t run, int64_t from, int64_t to) {
    const int64_t later = std::min(run + kRunsAhead, runs.count - 1),
                  step = std::max<int64_t>(apart, 64);
    const int64_t reach = (runs.offsets[later + 1] - runs.offsets[later]) * apart;
    for (int64_t at = 0; at < std::min(reach, kLinesAhead * step); at += step) {
      __builtin_prefetch(static_cast<const char*>(source.data) + runs.starts[later] * apart + at);
    }
    const int64_t start = runs.starts[run] + (from - runs.offsets[run]);
    source.strided->gather(static_cast<const char*>(source.data) + start * bytes, to - from, bytes,
                           bytes, static_cast<char*>(output) + (from - begin) * bytes, bytes);
  });
}

}  // namespace

int64_t row_offsets(Integers lengths, int64_t rows, const char* name, int64_t* offsets) {
  uint64_t bits = 0, total = offsets[0] = 0;
  if (rows == lengths.size) {
    lengths.visit([&](const auto* length) {
      for (int64_t i = 0; i < rows; ++i) {
        bits |= length[i];
        offsets[i + 1] = total += length[i];
      }
    });
  } else if (rows > 0) {
    const int64_t columns = lengths.size / rows;
    const auto kernel = FBGEMM_DISPATCH_FOR(lengths.size, sum_rows);
    std::atomic<uint64_t> all_bits = 0;
    parallel_ranges(rows, columns * item_bytes(lengths), [&](int64_t begin, int64_t end) {
      const Integers part = slice(lengths, begin * columns, (end - begin) * columns);
      all_bits |= kernel(part, end - begin, columns, offsets + 1 + begin);
    });
    bits = all_bits;
    for (int64_t i = 1; i <= rows; ++i) offsets[i] = total += offsets[i];
  }
  check_lengths(lengths, bits, name);
  return total;
}

void require_room(int64_t total, int64_t size, const char* of) {
  require(total <= size, "the sum of lengths is ", total, ", but ", of, " holds only ", size);
}

void require_rising(Integers offsets, const char* name) {
  if (offsets.size == 0) return;
  require(offsets[0] >= 0, name, "[0] is ", offsets[0], ", but must not be negative");
  const bool falls = FBGEMM_DISPATCH_FOR(offsets.size, falls_anywhere)(offsets);
  for (int64_t i = 1; falls && i < offsets.size; ++i) {
    require(offsets[i] >= offsets[i - 1], name, " must not decrease, but ", name, "[", i, "] is ",
            offsets[i], " after ", offsets[i - 1]);
  }
}

void require_fits(int64_t value, Integers type, const char* what) {
  require(type.is_64_bit || value <= INT32_MAX, what, " is ", value, ", but int32 ends at ",
          INT32_MAX);
}

void copy_runs(Runs runs, Items source, void* output) {
  const auto kernel = FBGEMM_DISPATCH_FOR(runs.total(), copy_part);
  parallel_parts(runs, source.item_bytes, [&](int64_t begin, int64_t end) {
    char* out = static_cast<char*>(output) + begin * source.item_bytes;
    (source.strided ? gather_part : kernel)(runs, begin, end, source, out);
  });
}

void count_along_runs(Runs runs, bool is_64_bit, void* output) {
  const auto kernel = FBGEMM_DISPATCH_FOR(runs.total(), count_part);
  const int64_t bytes = is_64_bit ? 8 : 4;
  parallel_parts(runs, bytes, [&](int64_t begin, int64_t end) {
    kernel(runs, begin, end, is_64_bit, static_cast<char*>(output) + begin * bytes);
  });
}

}  // namespace fbgemm_cpu

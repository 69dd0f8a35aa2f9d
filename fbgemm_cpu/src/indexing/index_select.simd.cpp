#include "indexing/index_select.h"

#include <algorithm>

#include "runtime/row_reader.h"
#include "simd/copy.h"
#include "simd/vector.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

constexpr int kLine = 64;
constexpr int kAhead = 12;      // rows that are fetched before their turn
constexpr int kAheadLines = 4;  // of each; the hardware follows on from there

FBGEMM_INLINE void prefetch_row(const void* base, uint64_t offset, int64_t bytes) {
  // The index may not have been checked yet: a wild prefetch is harmless.
  const uintptr_t row = reinterpret_cast<uintptr_t>(base) + offset;
  for (int line = 0; line < kAheadLines && line * kLine < bytes; ++line) {
    __builtin_prefetch(reinterpret_cast<const void*>(row + line * kLine));
  }
}

// Copies rows of at least `Chunk` bytes in whole chunks, the last overlapping the one before it.
// A `Chunk` of 0 takes empty rows, and strided ones.
template <int Chunk>
void gather(const RowSelection& selection, int64_t begin, int64_t end) {
  const auto [indices, matrix, rows, bytes, stride, selected, step, name, number, strided] =
      selection;
  const char* source = static_cast<const char*>(matrix);
  char* to = static_cast<char*>(selected) + begin * step;
  for (int64_t i = begin; i < end; ++i, to += step) {
    const uint64_t row = indices[i];
    if (row >= uint64_t(rows)) fail_index(selection, i);
    if constexpr (Chunk >= 16) {
      prefetch_row(source, uint64_t(indices[std::min(i + kAhead, indices.size - 1)]) * stride,
                   bytes);
    }
    if constexpr (Chunk > 0) {
      copy_in_chunks<Chunk>(to, source + row * stride, bytes);
    } else if (strided) {
      strided->gather(source + row * stride, 1, bytes, bytes, to, bytes);
    }
  }
}

template <class T>
FBGEMM_INLINE void add_row(float* sums, const T* terms, int64_t columns) {
  int64_t c = 0;
  for (; c + kLanes <= columns; c += kLanes) store(sums + c, load(sums + c) + load(terms + c));
  // The next row's loads would wait for a masked store that spans them, so the rest goes in fours.
  using Four = float __attribute__((vector_size(16)));
  for (; c + 4 <= columns; c += 4) {
    if constexpr (std::is_same_v<T, float>) {
      write(sums + c, read<Four>(sums + c) + read<Four>(terms + c));
    } else {
      const Floats wide = load(terms + c, First(4));
      write(sums + c, read<Four>(sums + c) + read<Four>(&wide));
    }
  }
  for (; c < columns; ++c) sums[c] += load_scalar(terms + c);
}

FBGEMM_INLINE void add_row(double* sums, const double* terms, int64_t columns) {
  for (int64_t c = 0; c < columns; ++c) sums[c] += terms[c];
}

// `sums` holds rows [begin, end) of the matrix.
template <class T, class Sum>
void scatter(const RowSelection& selection, int64_t begin, int64_t end, Sum* sums) {
  const auto [indices, matrix, rows, bytes, stride, selected, step, name, number, strided] =
      selection;
  const int64_t columns = bytes / sizeof(T);
  std::fill_n(sums, (end - begin) * columns, 0);
  constexpr int kBlock = 512;
  int64_t own[kBlock];
  RowReader reader(selected, strided, indices.size, step, bytes, bytes);
  for (int64_t first = 0; first < indices.size; first += kBlock) {
    // Whether an index falls in the range cannot be predicted, so it is listed without a branch.
    int count = 0;
    for (int64_t i = first; i < std::min(indices.size, first + kBlock); ++i) {
      const uint64_t row = indices[i];
      if (row >= uint64_t(rows)) fail_index(selection, i);
      own[count] = i;
      count += row - begin < uint64_t(end - begin);
    }
    const auto add_all = [&, indices = indices](auto row_at) FBGEMM_INLINE_LAMBDA {
      for (int k = 0; k < count; ++k) {
        const int64_t i = own[k], later = own[std::min(k + kAhead, count - 1)];
        prefetch_row(sums, (indices[later] - begin) * columns * sizeof(Sum), columns * sizeof(Sum));
        add_row(sums + (indices[i] - begin) * columns, static_cast<const T*>(row_at(i, later)),
                columns);
      }
    };
    if (strided) {
      add_all([&](int64_t i, int64_t) { return reader.at(i, 0, selection.row_bytes); });
      continue;
    }
    add_all([from = selected, apart = step, size = bytes](int64_t i, int64_t later) -> const void* {
      prefetch_row(from, later * apart, size);
      return static_cast<const char*>(from) + i * apart;
    });
  }
}

template <class T>
void scatter_as(const RowSelection& selection, int64_t begin, int64_t end) {
  const int64_t columns = selection.row_bytes / sizeof(T), size = (end - begin) * columns;
  T* output = static_cast<T*>(selection.matrix) + begin * columns;
  if constexpr (std::is_floating_point_v<T>) {
    scatter<T>(selection, begin, end, output);
  } else {
    const Scratch<float> sums(size);
    scatter<T>(selection, begin, end, sums.data());
    for_each_vector(size, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
      store(output + i, load(sums.data() + i, lanes), lanes);
    });
  }
}

}  // namespace

void gather_rows(const RowSelection& selection, int64_t begin, int64_t end) {
  constexpr decltype(&gather<0>) kByWidth[] = {gather<0>, gather<1>,  gather<2>,  gather<4>,
                                               gather<8>, gather<16>, gather<32>, gather<kLine>};
  const uint64_t chunk = selection.strided ? 0 : std::min<int64_t>(selection.row_bytes, kLine);
  kByWidth[std::bit_width(chunk)](selection, begin, end);
}

void scatter_rows(const RowSelection& selection, SumType type, int64_t begin, int64_t end) {
  constexpr decltype(&scatter_as<float>) kByType[] = {scatter_as<float>, scatter_as<Half>,
                                                      scatter_as<BFloat16>, scatter_as<double>};
  kByType[static_cast<int>(type)](selection, begin, end);
}

bool add_scaled_part(const ScaledVectors& terms, float* matrix, int64_t height, int part,
                     int parts) {
  const auto [vectors, count, dim, stride, rows, factors] = terms;
  // Runs of rows are dealt out by a hash, since the popular ones are often neighbours.
  constexpr int kRun = 16, kBlock = 1024;
  const auto is_own = [=](uint64_t row) {
    return (uint64_t{uint32_t(row / kRun * 0x9E3779B9)} * parts >> 32) == uint64_t(part);
  };
  for (int64_t row = 0; row < height; row += kRun) {
    if (is_own(row))
      std::fill_n(matrix + row * dim, std::min<int64_t>(kRun, height - row) * dim, 0.0f);
  }
  const int64_t each = rows.size / std::max<int64_t>(count, 1);
  int64_t own[2 * kBlock];
  for (int64_t next = 0; next < rows.size;) {
    int found = 0;
    uint64_t highest = 0;
    for (; next < rows.size && found < kBlock; next += kBlock) {
      rows.visit([&, end = std::min(rows.size, next + kBlock)](const auto* all)
                     FBGEMM_INLINE_LAMBDA {
                       for (int64_t i = next; i < end; ++i) {
                         own[found] = i;
                         found += is_own(all[i]);
                         highest = std::max<uint64_t>(highest, all[i]);
                       }
                     });
    }
    if (highest >= uint64_t(height)) return false;
    for (int k = 0; k < found; ++k) {
      const float* later = matrix + rows[own[std::min(k + kAhead, found - 1)]] * dim;
      for (int64_t c = 0; c < std::min<int64_t>(dim, 256); c += kLine / 4)
        __builtin_prefetch(later + c, 1);
      const float *from = vectors + own[k] / each * stride, factor = factors[own[k]];
      float* to = matrix + rows[own[k]] * dim;
      int64_t c = 0;
      for (; c + kLanes <= dim; c += kLanes)
        store(to + c, multiply_add(splat(factor), load(from + c), load(to + c)));
      for (; c < dim; ++c) to[c] += factor * from[c];
    }
  }
  return true;
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

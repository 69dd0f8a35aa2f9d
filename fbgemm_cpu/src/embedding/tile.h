// Sums rows in registers: the inner loop of the forward pass, and of the backward's gradient sums.
#pragma once

#include <array>
#include <utility>

#include "embedding/codecs.h"
#include "embedding/kernels.h"

namespace fbgemm_cpu::FBGEMM_ISA {

// A tile is the columns that one pass over the rows sums. Wider rows take several passes.
#ifdef FBGEMM_ISA_portable
constexpr int kTileVectors = 4;  // its conversions take many registers, and long to compile
#else
constexpr int kTileVectors = 8;
#endif
constexpr int kTileColumns = kTileVectors * kLanes;
// With AVX2, one pass over the usual 128 columns beats two, though a few of its sums are in memory.
constexpr int kWideVectors = kLanes == 8 ? 2 * kTileVectors : kTileVectors;

// `Vectors` vectors from `column` on, of which the last has the lanes `Last`.
template <class Codec, int Vectors, class Last>
struct Tile {
  static constexpr int kVectorBytes = code_bytes<Codec::kBits>(kLanes);

  Tile(const Codec& codec, int64_t column, int64_t dim)
      : codec(codec), offset(code_bytes<Codec::kBits>(column)), last(lanes_of(dim - column)) {}

  static Last lanes_of([[maybe_unused]] int64_t columns) {
    if constexpr (std::is_same_v<Last, All>) {
      return {};
    } else {
      return First(columns - (Vectors - 1) * kLanes);
    }
  }

  // Calls body(vector, lanes), unrolled so that the sums stay in registers.
  template <class Body>
  FBGEMM_INLINE void for_each(Body&& body) const {
#pragma GCC unroll 16
    for (int v = 0; v < Vectors - 1; ++v) body(v, All{});
    body(Vectors - 1, last);
  }

  template <bool InTable>
  FBGEMM_INLINE void sum(const RowPointer* rows, const float* weights, int64_t begin, int64_t end,
                         Floats (&sums)[Vectors]) const {
    // The narrowest masked load spans 16 bytes.
    constexpr int kLastBytes = std::max(kVectorBytes, std::is_same_v<Last, All> ? 0 : 16);
    constexpr int kBytes = (Vectors - 1) * kVectorBytes + kLastBytes + (Codec::kIsScaled ? 4 : 0);
    Floats biases = {};
    for_each([&](int v, auto) FBGEMM_INLINE_LAMBDA { sums[v] = Floats{}; });
    for (int64_t i = begin; i < end; ++i) {
      // FP32 rows are bound by the rate of memory, and more requests only add to its queue.
      InTable&& Codec::kBits < 32
          ? prefetch_after(rows, i, offset, kBytes)
          : prefetch_bytes(rows[i + prefetch_distance(kBytes)] + offset, kBytes);
      RowPointer row = rows[i];
      if (!row) [[unlikely]] {
        continue;
      }
      Floats factor;
      if constexpr (Codec::kIsScaled) {
        Floats pair = codec.scale_and_bias(row);
        if (weights) pair *= weights[i];
        biases += pair;
        factor = splat(pair[0]);
        row += codec.codes_offset;
      } else {
        factor = splat(weights ? weights[i] : 1.0f);
      }
      for_each([&](int v, auto lanes) FBGEMM_INLINE_LAMBDA {
        sums[v] =
            multiply_add(codec.decode(row + offset + v * kVectorBytes, lanes), factor, sums[v]);
      });
    }
    if constexpr (Codec::kIsScaled) {
      for_each([&](int v, auto) FBGEMM_INLINE_LAMBDA {
        sums[v] = in_column_order<Codec::kBits>(sums[v]) + biases[1];
      });
    }
  }

  const Codec codec;
  const int64_t offset;
  const Last last;
};

// Kernel<Codec, Vectors, Last>::run for a tile of 1 to kTileColumns columns.
template <template <class, int, class> class Kernel, class Codec>
auto tile_kernel(int64_t columns) {
  static constexpr auto kKernels = []<int... V>(std::integer_sequence<int, V...>) {
    return std::array{std::array{&Kernel<Codec, V + 1, All>::run...},
                      std::array{&Kernel<Codec, V + 1, First>::run...}};
  }(std::make_integer_sequence<int, kTileVectors>());
  return kKernels[columns % kLanes != 0][(columns - 1) / kLanes];
}

// The sums of neighbouring lanes: in each group of four, those of `a` and then those of `b`.
template <int... Lane>
FBGEMM_INLINE Floats add_pairs(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  return Floats{(Lane & 2 ? b : a)[(Lane & ~3) + Lane % 2 * 2]...} +
         Floats{(Lane & 2 ? b : a)[(Lane & ~3) + Lane % 2 * 2 + 1]...};
}

using FourFloats = float __attribute__((vector_size(16)));

// The dot products of four rows with one vector. They share its loads and their final shuffles.
template <class Codec>
FBGEMM_INLINE FourFloats dot_four(const Codec& codec, const RowPointer (&rows)[4],
                                  const float* vector, int64_t dim) {
  Decoder<Codec> decoders[4];
  Floats sums[4] = {};
#pragma GCC unroll 4
  for (int r = 0; r < 4; ++r) decoders[r].start(codec, rows[r]);
  for_each_vector(dim, [&](int64_t column, auto lanes) FBGEMM_INLINE_LAMBDA {
    const Floats factors = load(vector + column, lanes);
#pragma GCC unroll 4
    for (int r = 0; r < 4; ++r) {
      sums[r] = multiply_add(decoders[r].values(codec, column, lanes), factors, sums[r]);
    }
  });
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
  const Floats x =
      add_pairs(add_pairs(sums[0], sums[1], kEach), add_pairs(sums[2], sums[3], kEach), kEach);
  FourFloats total = {x[0], x[1], x[2], x[3]};
#pragma GCC unroll 4
  for (int i = 4; i < kLanes; i += 4) total += FourFloats{x[i], x[i + 1], x[i + 2], x[i + 3]};
  return total;
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

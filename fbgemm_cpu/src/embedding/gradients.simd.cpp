#include "embedding/tile.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

template <class Codec, int Vectors, class Last>
FBGEMM_INLINE void sum_tile(const RowPointer* gradients, const float* weights, int64_t count,
                            int64_t column, int64_t dim, float* sum) {
  const Tile<Codec, Vectors, Last> tile(Codec(Feature{}), column, dim);
  Floats sums[Vectors];
  tile.template sum<false>(gradients, weights, 0, count, sums);
  // The workspace is padded, and a whole vector can be forwarded to the load that follows.
  tile.for_each([&](int v, auto)
                    FBGEMM_INLINE_LAMBDA { store(sum + column + v * kLanes, sums[v]); });
}

template <class Codec>
[[gnu::noinline]] void sum_whole_tiles(const RowPointer* gradients, const float* weights,
                                       int64_t count, int64_t columns, float* sum) {
  int64_t column = 0;
  for (; column + kWideVectors * kLanes <= columns; column += kWideVectors * kLanes) {
    sum_tile<Codec, kWideVectors, All>(gradients, weights, count, column, columns, sum);
  }
  if (kWideVectors > kTileVectors && column < columns) {
    sum_tile<Codec, kTileVectors, All>(gradients, weights, count, column, columns, sum);
  }
}

template <class Codec, int Vectors, class Last>
struct SumRows {
  static void run(const RowPointer* gradients, const float* weights, int64_t count, int64_t dim,
                  float* sum) {
    const int64_t column = (dim - 1) & -int64_t{kTileColumns};
    if (column > 0) sum_whole_tiles<Codec>(gradients, weights, count, column, sum);
    sum_tile<Codec, Vectors, Last>(gradients, weights, count, column, dim, sum);
  }
};

template <class Codec>
SumGradients summer_of(int64_t dim) {
  if (dim % kTileColumns == 0) return sum_whole_tiles<Codec>;
  return tile_kernel<SumRows, Codec>(dim % kTileColumns);
}

template <class Codec>
void dot(const BagList& list, const float* gradient, int64_t stride, float* output) {
  constexpr int kRows = 4;
  const BagList bags = list;
  const Codec codec(*bags.feature);
  const int64_t dim = bags.feature->dim, bytes = bags.feature->row_bytes();
  const int distance = prefetch_distance(bytes) - kRows;
  for (int64_t bag = 0; bag < bags.count; ++bag, gradient += stride) {
    const int64_t begin = bags.bounds[bag], end = bags.bounds[bag + 1];
    const float share = bags.mean && end > begin ? 1.0f / (end - begin) : 1.0f;
    for (int64_t first = begin; first < end; first += kRows) {
      const RowPointer* rows = bags.rows + first;
      const int count = std::min<int64_t>(kRows, end - first);
      RowPointer own[kRows], some = rows[0];
      bool is_whole = count == kRows;
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        if (r < count) prefetch_bytes(rows[r + distance], bytes);
        is_whole &= (own[r] = rows[r]) != nullptr;
      }
      if (!is_whole) [[unlikely]] {
        // A pruned row, or one past the bag's end, is stood in for by another.
        for (int r = 1; r < count; ++r) some = rows[r] ? rows[r] : some;
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) own[r] = r < count && rows[r] ? rows[r] : some;
      }
      const FourFloats products = some ? dot_four(codec, own, gradient, dim) * share : FourFloats{};
      if (is_whole) [[likely]] {
        write(output + first, products);
      } else {
        for (int r = 0; r < count; ++r) output[first + r] = rows[r] ? products[r] : 0;
      }
    }
  }
}

}  // namespace

SumGradients gradient_summer(FloatType type, int64_t dim) {
  if (type == FloatType::fp32) return summer_of<FloatCodec<float>>(dim);
  if (type == FloatType::fp16) return summer_of<FloatCodec<Half>>(dim);
  return summer_of<FloatCodec<BFloat16>>(dim);
}

void dot_bags(const BagList& bags, const float* gradient, int64_t stride, float* output) {
  with_codec(bags.feature->format,
             [&]<class Codec>() { dot<Codec>(bags, gradient, stride, output); });
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

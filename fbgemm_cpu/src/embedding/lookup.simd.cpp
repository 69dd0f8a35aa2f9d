#include <cstring>

#include "embedding/tile.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

template <class Codec, int Vectors, class Last>
struct PoolTile {
  static void run(const BagList& list, const Destination& where, int64_t first_bag, int64_t end_bag,
                  int64_t column) {
    // Local copies cannot be changed by a store, so they stay in registers.
    const BagList bags = list;
    const Destination to = where;
    const Tile<Codec, Vectors, Last> tile(Codec(*bags.feature), column, bags.feature->dim);
    char* output = to.data + first_bag * to.stride + column * size_of(to.type);
    for (int64_t bag = first_bag; bag < end_bag; ++bag, output += to.stride) {
      const int64_t begin = bags.bounds[bag], end = bags.bounds[bag + 1];
      Floats sums[Vectors];
      tile.template sum<true>(bags.rows, bags.weights, begin, end, sums);
      if (bags.mean && end - begin > 1) {
        const float share = 1.0f / (end - begin);
        tile.for_each([&](int v, auto) FBGEMM_INLINE_LAMBDA { sums[v] *= share; });
      }
      if (std::is_same_v<Last, All> && to.bypass_cache) {
        tile.for_each([&](int v, auto) FBGEMM_INLINE_LAMBDA {
          stream(reinterpret_cast<float*>(output) + v * kLanes, sums[v]);
        });
        continue;
      }
      visit(to.type, static_cast<void*>(output), [&](auto* typed) FBGEMM_INLINE_LAMBDA {
        tile.for_each([&](int v, auto lanes)
                          FBGEMM_INLINE_LAMBDA { store(typed + v * kLanes, sums[v], lanes); });
      });
    }
  }
};

template <class Codec>
void pool(const BagList& bags, const Destination& to) {
  constexpr int kWideColumns = kWideVectors * kLanes;
  const int64_t dim = bags.feature->dim;
  // FP32 rows of a few lines arrive sooner in two passes, which keep more rows on their way.
  const int64_t wide_end = Codec::kBits < 32 || dim > 512 ? dim - dim % kWideColumns : 0;
  const auto pool_tiles = [&](int64_t first, int64_t end) {
    int64_t column = 0;
    for (; column < wide_end; column += kWideColumns) {
      PoolTile<Codec, kWideVectors, All>::run(bags, to, first, end, column);
    }
    for (; column < dim; column += kTileColumns) {
      const int64_t columns = std::min<int64_t>(dim - column, kTileColumns);
      tile_kernel<PoolTile, Codec>(columns)(bags, to, first, end, column);
    }
  };
  if (dim <= (wide_end ? kWideColumns : kTileColumns)) return pool_tiles(0, bags.count);
  // All tiles of a few rows are summed together, while the lines that they share are in L1.
  constexpr int kRowsTogether = 32;
  for (int64_t first = 0, end = 0; first < bags.count; first = end) {
    while (++end < bags.count && bags.bounds[end] - bags.bounds[first] < kRowsTogether) continue;
    pool_tiles(first, end);
  }
}

template <class Codec, class Store>
FBGEMM_INLINE void decode_each(const BagList& bags, char* output, int64_t stride, Store store) {
  const RowPointer* rows = bags.rows + bags.bounds[0];
  const Codec codec(*bags.feature);
  const int64_t dim = bags.feature->dim, bytes = std::min<int64_t>(bags.feature->row_bytes(), 1024);
  for (int64_t i = 0, count = bags.count; i < count; ++i, output += stride) {
    prefetch_after(bags.rows, bags.bounds[0] + i, 0, bytes);
    if (!rows[i]) [[unlikely]] {
      for_each_vector(dim,
                      [&](int64_t column, auto lanes) { store(output, column, Floats{}, lanes); });
      continue;
    }
    Decoder<Codec> row;
    row.start(codec, rows[i]);
    for_each_vector(dim, [&](int64_t column, auto lanes) FBGEMM_INLINE_LAMBDA {
      store(output, column, row.values(codec, column, lanes), lanes);
    });
  }
}

}  // namespace

bool rise_from_zero(Integers offsets) {
  return offsets.visit([count = offsets.size]<class T>(const T* values) {
    // With no value negative, no difference overflows, so one sign bit tells of both faults.
    using Unsigned = std::make_unsigned_t<T>;
    Unsigned signs = values[0];
    for (int64_t i = 1; i < count; ++i) signs |= values[i] | (Unsigned(values[i]) - values[i - 1]);
    return T(signs) >= 0;
  });
}

bool find_rows(const uint8_t* weights, const Feature& feature, const Batch& batch, int64_t begin,
               int64_t end, RowPointer* rows) {
  return batch.indices.visit([&](const auto* all) {
    const auto* indices = all + begin;
    const int64_t count = end - begin;
    const uint64_t height = feature.rows, stride = feature.stride;
    const uintptr_t table = reinterpret_cast<uintptr_t>(weights) + feature.offset;
    uint64_t signs = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t index = indices[i];
      signs |= index | (height - 1 - index);
      rows[i] = reinterpret_cast<RowPointer>(table + index * stride);
    }
    if (static_cast<int64_t>(signs) >= 0) [[likely]] {
      return true;
    }
    const uintptr_t first_row = height > 0 ? table : 0;
    int64_t strays = 0, pruned = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t index = indices[i];
      const uintptr_t instead = indices[i] == -1 ? 0 : first_row;
      rows[i] = reinterpret_cast<RowPointer>(index < height ? table + index * stride : instead);
      strays += index >= height;
      pruned += indices[i] == -1;
    }
    return batch.skip_pruned && strays == pruned;
  });
}

void copy_rows(const BagList& bags, const Destination& to) {
  const RowPointer* rows = bags.rows + bags.bounds[0];
  const int64_t bytes = bags.feature->row_bytes();
  char* output = to.data;
  for (int64_t i = 0; i < bags.count; ++i, output += to.stride) {
    prefetch_after(bags.rows, bags.bounds[0] + i, 0, std::min<int64_t>(bytes, 1024));
    if (!rows[i]) {
      std::memset(output, 0, bytes);
    } else if (to.bypass_cache) {
      for (int64_t at = 0; at < bytes; at += sizeof(Floats)) {
        Floats values;
        std::memcpy(&values, rows[i] + at, sizeof values);
        stream(reinterpret_cast<float*>(output + at), values);
      }
    } else {
      std::memcpy(output, rows[i], bytes);
    }
  }
  if (to.bypass_cache) finish_streams();
}

void decode_rows(const BagList& bags, const Destination& to) {
  with_codec(bags.feature->format, [&]<class Codec>() {
    if (to.bypass_cache) {
      decode_each<Codec>(bags, to.data, to.stride, [](char* row, int64_t column, Floats x, auto) {
        stream(reinterpret_cast<float*>(row) + column, x);
      });
      return finish_streams();
    }
    visit(to.type, static_cast<void*>(to.data), [&]<class T>(T*) {
      decode_each<Codec>(bags, to.data, to.stride,
                         [](char* row, int64_t column, Floats x, auto lanes) {
                           store(reinterpret_cast<T*>(row) + column, x, lanes);
                         });
    });
  });
}

void pool_bags(const BagList& bags, const Destination& destination) {
  with_codec(bags.feature->format, [&]<class Codec>() { pool<Codec>(bags, destination); });
  if (destination.bypass_cache) finish_streams();
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

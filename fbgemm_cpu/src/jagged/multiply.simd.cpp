#include <algorithm>
#include <array>
#include <utility>

#include "jagged/dense.h"
#include "quantize/batches.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

// With kTileRows, this fills three quarters of the registers with sums.
constexpr int kTileVectors = kAccumulators / 4;
constexpr int64_t kPanelColumns = kTileVectors * kLanes;

float* floats(const View& block) { return static_cast<float*>(block.data); }

// The operands of some columns of a product.
struct Panel {
  const float* b;
  int64_t b_stride, a_row_stride, a_column_stride, c_stride, depth;
  int last_lanes;
  float scale;
  bool accumulate;
  const float* bias;
};

template <int Rows, int Vectors, class Last = First>
void tile(const Panel& panel, const float* a, float* c) {
  const auto [first_b, b_stride, a_row_stride, a_column_stride, c_stride, depth, last_lanes, scale,
              accumulate, bias] = panel;
  const auto last = [](int lanes) {
    if constexpr (std::is_same_v<Last, All>)
      return All{};
    else
      return First(lanes);
  }(last_lanes);
  Floats sums[Rows][Vectors] = {};
  const float* b = first_b;
  for (int64_t k = 0; k < depth; ++k, a += a_column_stride, b += b_stride) {
    Floats right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      right[v] = v + 1 < Vectors ? load(b + v * kLanes) : load(b + v * kLanes, last);
    }
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Floats left = splat(a[r * a_row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(left, right[v], sums[r][v]);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      float* to = c + r * c_stride + v * kLanes;
      Floats x = sums[r][v] * scale;
      const float* term = bias ? bias + v * kLanes : to;
      if (accumulate) x += v + 1 < Vectors ? load(term) : load(term, last);
      v + 1 < Vectors ? store(to, x) : store(to, x, last);
    }
  }
}

template <size_t... I>
constexpr auto list_tiles(std::index_sequence<I...>) {
  return std::array{tile<I % kTileRows + 1, I / kTileRows + 1>...};
}
constexpr auto kTiles = list_tiles(std::make_index_sequence<kTileRows * kTileVectors>());

// The first two rounds stay within 128 bits, where shuffles are cheapest.
template <int Done = 1>
FBGEMM_INLINE void transpose(Floats (&x)[kLanes]) {
  constexpr auto kEach = std::make_index_sequence<kLanes>();
  constexpr int kSpan = Done < 4 ? 4 : kLanes, kRun = Done < 4 ? 1 : 4;
  Floats mixed[kLanes];
#pragma GCC unroll 8
  for (int i = 0; i < kLanes / 2; ++i) {
    mixed[i] = deinterleave<kSpan, kRun, 0>(x[2 * i], x[2 * i + 1], kEach);
    mixed[i + kLanes / 2] = deinterleave<kSpan, kRun, 1>(x[2 * i], x[2 * i + 1], kEach);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) x[i] = mixed[i];
  if constexpr (2 * Done < kLanes) transpose<2 * Done>(x);
}

}  // namespace

void pack_rows(const View& b, float* packed, int64_t width) {
  if (b.column_stride == 1) {
    for (int64_t k = 0; k < b.rows; ++k) {
      for_each_vector(b.columns, [&](int64_t j, auto lanes) {
        store(packed + k * width + j, load(floats(b) + k * b.row_stride + j, lanes));
      });
    }
    return;
  }
  const int64_t stride = b.column_stride, last = b.columns - 1;
  for (int64_t j = 0; j <= last; j += kLanes) {
    for (int64_t k = 0; k < b.rows; k += kLanes) {
      const First lanes(std::min<int64_t>(kLanes, b.rows - k));
      const float* from = floats(b) + k;
      Floats x[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) x[i] = load(from + std::min(j + i, last) * stride, lanes);
      transpose(x);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(packed + (k + i) * width + j, x[i]);
    }
  }
}

void multiply_tiles(const View& a, const View& b, const View& c, Update update) {
  // Rows that lie far apart share few cache sets, which matters once several tiles read them.
  const bool packs = b.column_stride != 1 || (b.row_stride > 128 && c.rows > 4 * kTileRows);
  std::optional<Scratch<float>> packed;
  if (packs) packed.emplace((b.rows + kLanes) * kPanelColumns);
  for (int64_t column = 0; column < c.columns; column += kPanelColumns) {
    const int columns = std::min(kPanelColumns, c.columns - column);
    if (packs) pack_rows(b.column_range(column, columns), packed->data(), kPanelColumns);
    const Panel panel = {.b = packs ? packed->data() : floats(b) + column,
                         .b_stride = packs ? kPanelColumns : b.row_stride,
                         .a_row_stride = a.row_stride,
                         .a_column_stride = a.column_stride,
                         .c_stride = c.row_stride,
                         .depth = b.rows,
                         .last_lanes = (columns - 1) % kLanes + 1,
                         .scale = static_cast<float>(update.scale),
                         .accumulate = update.accumulate,
                         .bias = update.bias ? update.bias + column : nullptr};
    const auto* tiles = &kTiles[(columns - 1) / kLanes * kTileRows];
    for (int64_t row = 0; row < c.rows; row += kTileRows) {
      const int64_t rows = std::min(kTileRows, c.rows - row);
      const bool is_whole = rows == kTileRows && columns == kPanelColumns;
      (is_whole ? tile<kTileRows, kTileVectors, All> : tiles[rows - 1])(
          panel, floats(a) + row * a.row_stride, floats(c) + row * c.row_stride + column);
    }
  }
}

void multiply_dots(const View& a, const View& b, const View& c, Update update) {
  const float scale = static_cast<float>(update.scale), *right = floats(b);
  for (int64_t row = 0; row < c.rows; ++row) {
    const float* left = floats(a) + row * a.row_stride;
    Floats sums = {};
    for_each_vector(a.columns, [&](int64_t k, auto lanes) {
      sums = multiply_add(load(left + k, lanes), load(right + k, lanes), sums);
    });
    float& to = floats(c)[row * c.row_stride];
    to = sum_of(sums) * scale + (update.accumulate ? to : 0);
  }
}

void convert_floats(const View& from, const View& to) {
  const auto convert = [&](const auto* in, auto* out) {
    const int64_t rows = from.rows, columns = from.columns;
    for (int64_t row = 0; row < rows; ++row, in += from.row_stride, out += to.row_stride) {
      for_each_vector(columns,
                      [=](int64_t j, auto lanes) { store(out + j, load(in + j, lanes), lanes); });
    }
  };
  if (to.type == NumberType::fp32) {
    visit(static_cast<FloatType>(from.type), from.data, [&](auto* in) { convert(in, floats(to)); });
  } else {
    visit(static_cast<FloatType>(to.type), to.data, [&](auto* out) { convert(floats(from), out); });
  }
}

void add_floats(const void* terms, FloatType type, int64_t count, float* sums) {
  visit(type, terms, [=](const auto* typed) {
    for_each_vector(count, [=](int64_t i, auto lanes) {
      store(sums + i, load(sums + i, lanes) + load(typed + i, lanes), lanes);
    });
  });
}

void combine_floats(const void* x, FloatType type, int64_t count, bool multiplies, void* results) {
  visit(type, results, [=]<class T>(T* out) {
    for_each_vector(count, [=](int64_t i, auto lanes) {
      const Floats a = load(static_cast<const T*>(x) + i, lanes), b = load(out + i, lanes);
      store(out + i, multiplies ? a * b : a + b, lanes);
    });
  });
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

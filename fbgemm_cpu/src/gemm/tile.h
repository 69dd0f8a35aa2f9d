// The register-blocked loop that every product runs. A codec says how a line of weights is read:
//
//   Vector                          Ints or Floats
//   kWords                          the 32-bit words of an input row that meet one line
//   weights<Word>(line, vector)     what that word multiplies, for one vector of the panel
//   multiply_add(input, weights, sums)
//   multiply_add_two(input, weights[2], sums[2])    optional: the same for two vectors at once
#pragma once

#include <algorithm>
#include <utility>

#include "gemm/kernels.h"
#include "simd/vector.h"

namespace fbgemm_cpu::FBGEMM_ISA {

constexpr int kPanelVectors = kPanelColumns / kLanes;

// A quarter of the registers is left for the operands.
#if defined(FBGEMM_ISA_avx512) || defined(FBGEMM_ISA_neon)
constexpr int kTileVectors = 24;
#else
constexpr int kTileVectors = 12;
#endif
constexpr int kTileRows = std::min(kMostTileRows, kTileVectors / kPanelVectors);

// Calls body(i) for each i in [0, Count), as a constant.
template <int Count, class Body>
FBGEMM_INLINE void unrolled(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) FBGEMM_INLINE_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

#define FBGEMM_UNROLL _Pragma("GCC unroll 24")

// One word for each of a vector's outputs.
FBGEMM_INLINE Words words_of(const uint8_t* line, int vector) {
  return read<Words>(line + vector * sizeof(Words));
}

// The sums of one tile, and its place in the operands.
template <class Codec, int Rows, int Panels>
struct Accumulator {
  using Vector = typename Codec::Vector;
  static constexpr int kVectors = Panels * kPanelVectors;

  FBGEMM_INLINE explicit Accumulator(const Tile& tile)
      : input(tile.input),
        weights(tile.weights),
        ahead(tile.ahead),
        input_stride(tile.input_stride),
        panel_stride(tile.panel_stride),
        ahead_step(tile.ahead_step * Panels / kBlockPanels) {}

  // Calls body(sum, row, vector) for each sum.
  template <class Body>
  FBGEMM_INLINE void for_each_sum(Body body) {
    FBGEMM_UNROLL for (int i = 0; i < Rows * kVectors; ++i) {
      body(sums[i / kVectors][i % kVectors], i / kVectors, i % kVectors);
    }
  }

  FBGEMM_INLINE const uint8_t* line_of(int vector) const {
    return weights + vector / kPanelVectors * panel_stride;
  }

  FBGEMM_INLINE Vector input_word(int row, int word) const {
    const char* at = input + row * input_stride + 4 * word;
    if constexpr (std::is_same_v<Vector, Floats>) return splat(read<float>(at));
    return Vector(Ints{} + read<int32_t>(at));
  }

  template <class With = Codec>
  FBGEMM_INLINE void add_lines(int64_t lines) {
    for (; lines > 0; --lines, weights += kLineBytes, input += 4 * Codec::kWords) {
      prefetch();
      unrolled<Codec::kWords>([&](auto word) FBGEMM_INLINE_LAMBDA { add_word<With, word>(); });
    }
  }

  // A short tile is usually the only one of its block, and waits on its own weights.
  FBGEMM_INLINE void prefetch() {
    if constexpr (Rows < std::min(kTileRows, 5)) {
      FBGEMM_UNROLL for (int panel = 0; panel < Panels; ++panel) {
        __builtin_prefetch(weights + panel * panel_stride + 8 * kLineBytes);
      }
    } else {
      __builtin_prefetch(ahead, 0, 2);
      if (Panels > 2) __builtin_prefetch(ahead + kLineBytes, 0, 2);
      ahead += ahead_step;
    }
  }

  // The fewer operands stay in registers while the others pass by.
  template <class With, int Word>
  FBGEMM_INLINE void add_word() {
    const auto weights_of = [&](int v) FBGEMM_INLINE_LAMBDA {
      return Codec::template weights<Word>(line_of(v), v % kPanelVectors);
    };
    Vector held[std::min(Rows, kVectors)];
    if constexpr (Rows < kVectors) {
      FBGEMM_UNROLL for (int r = 0; r < Rows; ++r) held[r] = input_word(r, Word);
      FBGEMM_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vector w = weights_of(v);
        FBGEMM_UNROLL for (int r = 0; r < Rows; ++r) {
          sums[r][v] = With::multiply_add(held[r], w, sums[r][v]);
        }
      }
    } else {
      FBGEMM_UNROLL for (int v = 0; v < kVectors; ++v) held[v] = weights_of(v);
      FBGEMM_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vector x = input_word(r, Word);
        if constexpr (kVectors == 2 && requires { With::multiply_add_two; }) {
          With::multiply_add_two(x, held, sums[r]);
        } else {
          FBGEMM_UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[r][v] = With::multiply_add(x, held[v], sums[r][v]);
          }
        }
      }
    }
  }

  Vector sums[Rows][kVectors];
  const char* input;
  const uint8_t *weights, *ahead;
  const int64_t input_stride, panel_stride, ahead_step;
};

// Sums whole lines, for formats that have no groups.
template <class Codec>
struct LineLoop {
  template <int Rows, int Panels>
  [[gnu::noinline]] static void run(const Tile& tile) {
    using Vector = typename Codec::Vector;
    uint32_t* const out = tile.sums;
    const bool resume = Codec::kResumes && tile.resume;
    Accumulator<Codec, Rows, Panels> accumulator(tile);
    accumulator.for_each_sum([=](Vector& sum, int r, int v) FBGEMM_INLINE_LAMBDA {
      sum = resume ? read<Vector>(out + r * kBlockColumns + v * kLanes) : Vector{};
    });
    accumulator.add_lines(tile.lines);
    accumulator.for_each_sum([=](Vector& sum, int r, int v) FBGEMM_INLINE_LAMBDA {
      write(out + r * kBlockColumns + v * kLanes, Codec::finish(sum));
    });
  }
};

// What most codecs leave as it is.
template <class V, int WordCount>
struct CodecBase {
  using Vector = V;
  static constexpr int kWords = WordCount;
  static constexpr bool kResumes = false;  // whether Tile::resume may be set
  FBGEMM_INLINE static V finish(V sums) { return sums; }
};

// Runs a tile as one or more loops, each as wide as the registers allow. Few rows thus take many
// panels at once, which keeps enough sums and enough streams of weights in flight.
template <class Loop, int Rows>
void multiply_tile(const Tile& tile) {
  if constexpr (Rows > 1) {
    if (tile.rows < Rows) return multiply_tile<Loop, Rows - 1>(tile);
  }
  constexpr int kFit = kTileVectors / (Rows * kPanelVectors);
  constexpr int kWide = kFit >= 4 ? 4 : kFit >= 2 && Rows < 3 ? 2 : 1;
  for (Tile part = tile; part.panels > 0;) {
    const int width = part.panels >= kWide ? kWide : 1;
    (width == 1 ? Loop::template run<Rows, 1> : Loop::template run<Rows, kWide>)(part);
    part.panels -= width;
    part.weights += width * part.panel_stride;
    part.sums += width * kPanelColumns;
    part.ahead += part.ahead_step * width / kBlockPanels * part.lines;
  }
}

template <class Codec, int Rows = kTileRows, class Loop = LineLoop<Codec>>
constexpr TileKernel kernel_of(InputForm form) {
  return {multiply_tile<Loop, Rows>, form, Rows, Codec::kWords};
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

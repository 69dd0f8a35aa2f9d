// Products on Intel's AMX, which multiplies registers of 16 rows of 64 bytes.
//
// Sixteen lines of a panel are one such register as they lie, for int8 and for BF16. The kernel
// takes the instructions as a parameter, so that the tests can run it on a model of them.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "gemm/kernels.h"

namespace fbgemm_cpu {

// The kernel for InputForm::bytes or InputForm::bf16, if AMX is in use. Tests replace it.
extern std::optional<TileKernel> (*find_amx_kernel)(InputForm form);

// The operand of LDTILECFG.
struct alignas(64) AmxShapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};
static_assert(sizeof(AmxShapes) == 64);

// A Unit has configure(shapes), release(), and for numbered registers zero(), load(from, stride),
// stream(from, stride), store(to, stride) and multiply_add(), of sums, input and weights.
template <class Unit>
class AmxKernel {
 public:
  static TileKernel of(InputForm form) { return {multiply, form, 2 * kRows, 1, kRows, release}; }

 private:
  static constexpr int kRows = 16, kLines = 16;
  static constexpr int64_t kSumStride = kBlockColumns * sizeof(uint32_t);
  // Registers 0 to 3 hold the sums of two halves of the rows by two panels.
  static constexpr int kUpper = 4, kLower = 5, kLeft = 6, kRight = 7;

  // Where one step of kLines lines reads.
  struct Operands {
    const char* input;
    int64_t input_stride;
    const uint8_t* weights;
    int64_t panel_stride;
  };

  // Setting the shapes takes as long as a dozen multiplications, so it is done when they change.
  static int& configured_rows() {
    thread_local int rows = 0;
    return rows;
  }

  static void configure(int rows) {
    if (std::exchange(configured_rows(), rows) == rows) return;
    AmxShapes shapes;
    for (int i = 0; i <= kRight; ++i) {
      shapes.row_bytes[i] = kLineBytes;
      shapes.rows[i] = i < kLeft ? rows : kLines;
    }
    Unit::configure(shapes);
  }

  // Others set shapes of their own, and a thread that holds none is quicker to switch.
  static void release() {
    if (std::exchange(configured_rows(), 0)) Unit::release();
  }

  // Registers are not renamed, so each load comes just before its first use. The weights pass by
  // the first-level cache, which leaves it to the input.
  template <bool Tall, bool Wide>
  [[gnu::always_inline]] static void step(const Operands& from, int64_t lower_row) {
    Unit::template load<kUpper>(from.input, from.input_stride);
    Unit::template stream<kLeft>(from.weights, kLineBytes);
    Unit::template multiply_add<0, kUpper, kLeft>();
    if constexpr (Wide) {
      Unit::template stream<kRight>(from.weights + from.panel_stride, kLineBytes);
      Unit::template multiply_add<1, kUpper, kRight>();
    }
    if constexpr (Tall) {
      Unit::template load<kLower>(from.input + lower_row * from.input_stride, from.input_stride);
      Unit::template multiply_add<2, kLower, kLeft>();
      if constexpr (Wide) Unit::template multiply_add<3, kLower, kRight>();
    }
  }

  // The lower half overlaps the upper one if need be, so that both have the same shape.
  template <bool Tall, bool Wide>
  static void sum_panels(const Tile& tile, int panel, std::optional<Operands> last) {
    const int64_t lower_row = tile.rows - kRows, ahead_bytes = tile.ahead_step * kLines / 2;
    Operands from = {tile.input, tile.input_stride, tile.weights + panel * tile.panel_stride,
                     tile.panel_stride};
    const uint8_t* ahead = tile.ahead + tile.ahead_step * tile.lines * panel / kBlockPanels;
    Unit::template zero<0>(), Unit::template zero<1>();
    Unit::template zero<2>(), Unit::template zero<3>();
    for (int64_t steps = tile.lines / kLines; steps > 0; --steps, ahead += ahead_bytes) {
      step<Tall, Wide>(from, lower_row);
      from.input += kLineBytes, from.weights += kLines * kLineBytes;
      for (int64_t i = 0; i < ahead_bytes; i += kLineBytes) __builtin_prefetch(ahead + i, 0, 2);
    }
    if (last) {
      last->weights += panel * last->panel_stride;
      step<Tall, Wide>(*last, lower_row);
    }
    uint32_t* sums = tile.sums + panel * kPanelColumns;
    Unit::template store<0>(sums, kSumStride);
    if constexpr (Wide) Unit::template store<1>(sums + kPanelColumns, kSumStride);
    if constexpr (Tall) {
      sums += lower_row * kBlockColumns;
      Unit::template store<2>(sums, kSumStride);
      if constexpr (Wide) Unit::template store<3>(sums + kPanelColumns, kSumStride);
    }
  }

  static void multiply(const Tile& tile) {
    configure(std::min(tile.rows, kRows));
    // The lines that fill no step come at the end of one more, whose input begins with zeros.
    alignas(kLineBytes) char input[2 * kRows][kLineBytes];
    alignas(kLineBytes) uint8_t weights[kBlockPanels][kLines][kLineBytes];
    std::optional<Operands> last;
    if (const int64_t lines = tile.lines % kLines) {
      std::memset(input, 0, tile.rows * kLineBytes);
      for (int row = 0; row < tile.rows; ++row) {
        std::memcpy(&input[row][4 * (kLines - lines)],
                    tile.input + row * tile.input_stride + 4 * (tile.lines - lines), 4 * lines);
      }
      if (tile.lines > kLines) {
        const uint8_t* overlapping = tile.weights + (tile.lines - kLines) * kLineBytes;
        last = {input[0], kLineBytes, overlapping, tile.panel_stride};
      } else {
        std::memset(weights, 0, sizeof weights);
        for (int panel = 0; panel < tile.panels; ++panel) {
          std::memcpy(weights[panel][kLines - lines], tile.weights + panel * tile.panel_stride,
                      lines * kLineBytes);
        }
        last = {input[0], kLineBytes, weights[0][0], sizeof weights[0]};
      }
    }
    for (int panel = 0; panel < tile.panels; panel += 2) {
      const bool is_wide = panel + 1 < tile.panels;
      const auto tall = is_wide ? sum_panels<true, true> : sum_panels<true, false>;
      const auto flat = is_wide ? sum_panels<false, true> : sum_panels<false, false>;
      (tile.rows > kRows ? tall : flat)(tile, panel, last);
    }
  }
};

}  // namespace fbgemm_cpu

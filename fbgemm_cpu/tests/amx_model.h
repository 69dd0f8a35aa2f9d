// AMX's instructions in plain loops, as Intel's Software Developer's Manual defines them.
// What would be a fault on the processor fails a CHECK.
#pragma once

#include <bit>

#include "check.h"
#include "gemm/amx.h"

namespace fbgemm_cpu {

struct AmxState {
  AmxShapes shapes = {.palette = 0};
  uint8_t registers[8][16][64];
  int64_t multiplications = 0;
};
inline thread_local AmxState amx_state;

template <InputForm Form>
struct AmxModel {
  static void configure(const AmxShapes& shapes) {
    CHECK(shapes.palette == 1 && shapes.start_row == 0);
    for (const uint8_t byte : shapes.reserved) CHECK(byte == 0);
    for (int i = 0; i < 16; ++i) {
      CHECK(shapes.rows[i] <= (i < 8 ? 16 : 0) && shapes.row_bytes[i] <= 64);
      CHECK((shapes.rows[i] == 0) == (shapes.row_bytes[i] == 0));
    }
    amx_state.shapes = shapes;
    std::memset(amx_state.registers, 0, sizeof amx_state.registers);
  }

  static void release() { amx_state.shapes = {.palette = 0}; }

  template <int Register>
  static void zero() {
    rows(Register);
    std::memset(amx_state.registers[Register], 0, sizeof amx_state.registers[0]);
  }

  template <int Register>
  static void load(const void* from, int64_t stride) {
    zero<Register>();
    for (int row = 0; row < rows(Register); ++row) {
      std::memcpy(amx_state.registers[Register][row], static_cast<const char*>(from) + row * stride,
                  4 * words(Register));
    }
  }

  template <int Register>
  static void stream(const void* from, int64_t stride) {
    load<Register>(from, stride);
  }

  template <int Register>
  static void store(void* to, int64_t stride) {
    for (int row = 0; row < rows(Register); ++row) {
      std::memcpy(static_cast<char*>(to) + row * stride, amx_state.registers[Register][row],
                  4 * words(Register));
    }
  }

  // TDPBUSD or TDPBF16PS.
  template <int Sums, int Input, int Weights>
  static void multiply_add() {
    static_assert(Sums != Input && Sums != Weights && Input != Weights);
    CHECK(rows(Sums) == rows(Input) && words(Sums) == words(Weights));
    CHECK(words(Input) == rows(Weights));
    auto& registers = amx_state.registers;
    ++amx_state.multiplications;
    for (int m = 0; m < rows(Sums); ++m) {
      for (int n = 0; n < words(Sums); ++n) {
        uint32_t sum;
        float halves[2] = {};  // the even and the odd products are summed apart
        std::memcpy(&sum, &registers[Sums][m][4 * n], 4);
        for (int k = 0, count = words(Input); k < count; ++k) {
          const uint8_t *x = &registers[Input][m][4 * k], *w = &registers[Weights][k][4 * n];
          if constexpr (Form == InputForm::bf16) {
            for (const int i : {0, 1}) {
              halves[i] = flushed(std::fma(widened(x + 2 * i), widened(w + 2 * i), halves[i]));
            }
          } else {
            for (const int i : {0, 1, 2, 3}) sum += x[i] * static_cast<int8_t>(w[i]);
          }
        }
        if constexpr (Form == InputForm::bf16) {
          const float total = flushed(std::bit_cast<float>(sum)) + flushed(halves[0] + halves[1]);
          sum = std::bit_cast<uint32_t>(flushed(total));
        }
        std::memcpy(&registers[Sums][m][4 * n], &sum, 4);
      }
    }
  }

 private:
  static int rows(int number) {
    CHECK(amx_state.shapes.palette == 1 && amx_state.shapes.rows[number] > 0);
    return amx_state.shapes.rows[number];
  }

  static int words(int number) {
    CHECK(amx_state.shapes.row_bytes[number] % 4 == 0);
    return amx_state.shapes.row_bytes[number] / 4;
  }

  static float flushed(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }
  static float widened(const uint8_t* bytes) {
    return flushed(std::bit_cast<float>(uint32_t{bytes[1]} << 24 | bytes[0] << 16));
  }
};

// Calls `body` with the model in the processor's place, whatever this machine has.
template <class Body>
void on_amx_model(Body body) {
  const auto real = std::exchange(find_amx_kernel, [](InputForm form) {
    return std::optional(form == InputForm::bf16 ? AmxKernel<AmxModel<InputForm::bf16>>::of(form)
                                                 : AmxKernel<AmxModel<InputForm::bytes>>::of(form));
  });
  body();
  find_amx_kernel = real;
  CHECK(amx_state.shapes.palette == 0);
}

}  // namespace fbgemm_cpu

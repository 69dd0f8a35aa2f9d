#include "interaction/skipping.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "simd/vector.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

// Each term loads a whole row of a panel, so the panel must stay in the first-level cache. Eight
// sums keep two multipliers busy.
constexpr int kVectors = 8, kColumns = kVectors * kLanes;
constexpr int kDepth = kLanes > 8 ? 32 : 64;

// A bit for each of a packed row's first `depth` values that is not zero.
uint64_t nonzeros_of(const float* row, int64_t depth) {
  const auto either = [](Floats a, Floats b) { return Floats(Words(a) | Words(b)); };
  uint64_t mask = 0;
  for (int first = 0; first < kDepth; first += 16) {
    Words bits = {};
    for (int i = 0; i < 16; i += kLanes) {
      bits |= Words(load(row + first + i) != 0) & (Words{} + (1u << i)) << lane_numbers();
    }
    mask |= uint64_t{std::bit_cast<uint32_t>(reduce(Floats(bits), either))} << first;
  }
  return mask & ~uint64_t{0} >> (64 - depth);
}

bool is_finite(const float* panel, int64_t depth) {
  Words largest = {};
  for (int64_t i = 0; i < depth * kColumns; i += kLanes) {
    const Words bits = Words(load(panel + i)) << 1;
    largest = bits > largest ? bits : largest;
  }
  return !any(largest >= 0xff000000);
}

struct Sums {
  const float* from;
  int64_t from_stride;
  float* to;
  int64_t stride;
  float floor;
};

void add_terms(const float* factors, const uint64_t* masks, int64_t rows, const float* panel,
               const Sums given) {
  for (int64_t row = 0; row < rows; ++row, factors += kDepth) {
    const float* from = given.from + row * given.from_stride;
    float* to = given.to + row * given.stride;
    Floats sums[kVectors];
    _Pragma("GCC unroll 8") for (int v = 0; v < kVectors; ++v) sums[v] = load(from + v * kLanes);
    if (row + 2 < rows) {
      for (int i = 0; i < kColumns; i += 16) __builtin_prefetch(to + 2 * given.stride + i, 1);
    }
    for (uint64_t mask = masks[row]; mask; mask &= mask - 1) {
      const uint64_t k = static_cast<unsigned>(std::countr_zero(mask));
      const float* line = panel + k * kColumns;
      asm("" : "+r"(line));  // or each load adds two registers, which costs x86 a micro-operation
      const Floats factor = splat(factors[k]);
      _Pragma("GCC unroll 8") for (int v = 0; v < kVectors; ++v) {
        sums[v] = multiply_add(factor, load(line + v * kLanes), sums[v]);
      }
    }
    _Pragma("GCC unroll 8") for (int v = 0; v < kVectors; ++v) {
      store(to + v * kLanes, max(splat(given.floor), sums[v]));
    }
  }
}

}  // namespace

bool multiply_nonzeros(const View& a, const View& b, const float* bias, float floor,
                       const View& c) {
  const int64_t rows = c.rows, whole = c.columns / kColumns * kColumns;
  const Scratch<float> factors((rows + kLanes) * kDepth);
  const Scratch<uint64_t> masks(rows);
  const Scratch<float> panel((kDepth + kLanes) * kColumns), shifts(whole + kColumns);
  const Scratch<float> rest(whole < c.columns ? rows * kColumns : 0);  // the last columns, padded
  std::fill_n(panel.data(), kDepth * kColumns, 0.0f);
  std::fill_n(shifts.data(), whole + kColumns, 0.0f);
  if (bias) std::copy_n(bias, c.columns, shifts.data());
  float* const output = static_cast<float*>(c.data);
  for (int64_t k = 0; k < a.columns; k += kDepth) {
    const int64_t depth = std::min<int64_t>(kDepth, a.columns - k);
    pack_rows(a.column_range(k, depth), factors.data(), kDepth);
    for (int64_t row = 0; row < rows; ++row)
      masks[row] = nonzeros_of(&factors[row * kDepth], depth);
    for (int64_t column = 0; column < c.columns; column += kColumns) {
      const int64_t width = std::min<int64_t>(kColumns, c.columns - column);
      pack_rows(b.row_range(k, depth).column_range(column, width), panel.data(), kColumns);
      if (!is_finite(panel.data(), depth)) return false;
      float* const to = column < whole ? output + column : rest.data();
      const int64_t stride = column < whole ? c.row_stride : kColumns;
      add_terms(factors.data(), masks.data(), rows, panel.data(),
                {k ? to : &shifts[column], k ? stride : 0, to, stride,
                 k + depth < a.columns ? -INFINITY : floor});
    }
  }
  for (int64_t row = 0; row < rows && whole < c.columns; ++row) {
    std::copy_n(&rest[row * kColumns], c.columns - whole, output + row * c.row_stride + whole);
  }
  return true;
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

// Zero points, scales, bias, ReLU and rounding. Nothing is fused, so that integer products give
// the same bits on every instruction set.
#include <algorithm>
#include <cmath>

#include "gemm/kernels.h"
#include "simd/elements.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

template <bool Integer, class T>
void finish(const Epilogue& shared, const uint32_t* sums, const RowTerms* terms, Patch patch,
            T* output) {
  const Epilogue epilogue = shared;  // a copy, which the stores cannot alias
  const Floats floor = splat(epilogue.relu ? 0 : -INFINITY);
  const Floats inverse_scale = splat(1 / epilogue.quantization.scale);
  const Ints output_zero_point = Ints{} + epilogue.quantization.zero_point;
  for_each_vector(patch.columns, [&](int64_t i, auto lanes) FBGEMM_INLINE_LAMBDA {
    const int64_t column = patch.column + i;
    const auto words = [&](const int32_t* array) FBGEMM_INLINE_LAMBDA {
      return Integer && array ? Words(load_ints(array + column, lanes)) : Words{};
    };
    const Words code_sums = words(epilogue.code_sums), zero_points = words(epilogue.zero_points);
    const Words integer_bias = words(epilogue.integer_bias);
    const Floats scales = epilogue.scales ? load(epilogue.scales + column, lanes) : splat(1);
    const Floats bias = epilogue.bias ? load(epilogue.bias + column, lanes) : Floats{};
    for (int row = 0; row < patch.rows; ++row) {
      T* to = output + row * epilogue.output.stride + i;
      Words sum = read<Words>(sums + row * kBlockColumns + i);
      if constexpr (Integer) {
        // Any step may wrap, as the result is known to fit.
        sum += integer_bias - code_sums * static_cast<uint32_t>(terms[row].zero_point) -
               terms[row].excess;
        if (epilogue.zero_points) sum -= zero_points * terms[row].sum;
      }
      if constexpr (std::is_same_v<T, int32_t>) {
        store_ints(to, epilogue.relu ? (Ints(sum) > 0) & Ints(sum) : Ints(sum), lanes);
      } else {
        const Floats total = Integer ? to_floats(Ints(sum)) : Floats(sum);
        const Floats result = max(floor, total * (scales * terms[row].scale) + bias);
        if constexpr (std::is_same_v<T, uint8_t>) {
          store_rounded(to, result * inverse_scale, output_zero_point, 0, 255, lanes);
        } else {
          store(to, result, lanes);
        }
      }
    }
  });
}

}  // namespace

void finish_patch(const Epilogue& epilogue, const uint32_t* sums, const RowTerms* terms,
                  Patch patch) {
  visit_elements(
      epilogue.output.type, epilogue.output.at(patch.row, patch.column), [&]<class T>(T* output) {
        if constexpr (!Float8<T> && !std::is_same_v<T, int8_t>) {
          (epilogue.code_sums ? finish<true, T> : finish<false, T>)(epilogue, sums, terms, patch,
                                                                    output);
        }
      });
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

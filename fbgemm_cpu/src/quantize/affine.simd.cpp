#include "quantize/affine.h"

#include "quantize/batches.h"
#include "simd/elements.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

// Calls body(i, lanes, scale, zero_point) for each vector of a run.
template <class Body>
FBGEMM_INLINE void for_each_parameter(int64_t count, const RunParameters parameters, Body body) {
  if (!parameters.scales) {
    const Floats scale = splat(parameters.shared.scale);
    const Ints zero_point = Ints{} + parameters.shared.zero_point;
    return for_each_vector(count, [&](int64_t i, auto lanes)
                                      FBGEMM_INLINE_LAMBDA { body(i, lanes, scale, zero_point); });
  }
  for (int64_t i = 0; i < count; i += kLanes) {
    const First lanes(std::min<int64_t>(count - i, kLanes));
    body(i, lanes, load(parameters.scales + i, lanes),
         parameters.zero_points ? load_ints(parameters.zero_points + i, lanes) : Ints{});
  }
}

}  // namespace

ValueRange range_with_zero(const float* values, int64_t count) {
  // Read as integers, the bits of floats put NaNs beyond the infinities, and their maxima have a
  // latency of one cycle. Negative floats win the unsigned maximum, positive ones the signed.
  Words negative = Words{} + 0x80000000;
  Ints positive = {};
  for_each_vector(count, [&](int64_t i, auto lanes) {
    const Words bits = Words(load(values + i, lanes));
    negative = bits > negative ? bits : negative;
    positive = Ints(bits) > positive ? Ints(bits) : positive;
  });
  if (any((negative > 0xff800000) | (positive > 0x7f800000))) return {NAN, NAN};
  return {min_of(Floats(negative)), max_of(Floats(positive))};
}

void encode_within_range(const float* from, int64_t count, Quantization chosen, uint8_t* to) {
  const float inverse = 1 / chosen.scale;
  encode_values<8>(from, count, 0, to, [=](Floats x) FBGEMM_INLINE_LAMBDA {
    return Ints(Words(round_to_ints(x * inverse)) + static_cast<uint32_t>(chosen.zero_point));
  });
}

void decode_run(const void* from, ElementType type, int64_t count, const RunParameters& parameters,
                float* to) {
  visit_elements(type, from, [&]<class T>(const T* typed) {
    for_each_parameter(count, parameters,
                       [=](int64_t i, auto lanes, Floats scale, Ints zero_point) {
                         Floats x = load(typed + i, lanes);
                         if constexpr (std::is_integral_v<T>) x -= to_floats(zero_point);
                         store(to + i, x * scale, lanes);
                       });
  });
}

void encode_run(const float* from, int64_t count, const RunParameters& parameters, CodeRange codes,
                void* to, ElementType type) {
  visit_elements(type, to, [&]<class T>(T* typed) {
    if constexpr (sizeof(T) == 1) {
      for_each_parameter(count, parameters,
                         [=](int64_t i, auto lanes, Floats scale, Ints zero_point) {
                           const Floats x = load(from + i, lanes);
                           if constexpr (Float8<T>) {
                             store(typed + i, x / scale, lanes);
                           } else {
                             store_rounded(typed + i, x * (1 / scale), zero_point, codes.lowest,
                                           codes.highest, lanes);
                           }
                         });
    } else if constexpr (!std::is_integral_v<T>) {
      for_each_vector(
          count, [=](int64_t i, auto lanes) { store(typed + i, load(from + i, lanes), lanes); });
    }
  });
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

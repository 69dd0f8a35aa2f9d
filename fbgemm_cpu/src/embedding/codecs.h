// Row formats. A codec loads a vector of a row as floats and, if it can be trained, stores one.
#pragma once

#include <cmath>

#include "embedding/layout.h"
#include "simd/vector.h"

namespace fbgemm_cpu::FBGEMM_ISA {

constexpr uint32_t kSignBit = 0x80000000;

// Stochastic rounding takes the top bits of `noise`: this many.
constexpr int kNoiseBits = 13;

FBGEMM_INLINE Floats noise_below(float limit, Words noise) {
  return to_floats(Ints(noise >> (32 - kNoiseBits))) * (limit / (1 << kNoiseBits));
}

template <class T>
struct FloatCodec {
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr bool kIsScaled = false;

  explicit FloatCodec(const Feature&) {}

  template <class Lanes>
  FBGEMM_INLINE Floats decode(const uint8_t* from, Lanes lanes) const {
    return load(reinterpret_cast<const T*>(from), lanes);
  }

  template <class Lanes>
  FBGEMM_INLINE void encode(uint8_t* to, Floats x, Lanes lanes) const {
    store(reinterpret_cast<T*>(to), x, lanes);
  }

  // Adds a random share of the gap to the next stored number, and rounds toward zero.
  template <class Lanes>
  FBGEMM_INLINE void encode(uint8_t* to, Floats x, Words noise, Lanes lanes) const {
    if constexpr (std::is_same_v<T, Half>) {
      // Subnormal halves share the gap of 2^-14. Each maximum acts on numbers of one sign.
      const auto larger = [](auto a, auto b) FBGEMM_INLINE_LAMBDA { return a > b ? a : b; };
      const Words own = larger(Words(x), Words(splat(0x1p-14f)));
      const Words raised = Words(larger(Ints(own), Ints(splat(-0x1p-14f))));
      // The mask leaves a power of two below 2, so that no number overflows or becomes a NaN.
      const Floats unit = Floats((raised - ((10 + kNoiseBits) << 23)) & 0xbf800000);
      const Floats noisy = multiply_add(unit, to_floats(Ints(noise >> (32 - kNoiseBits))), x);
      store_truncated(reinterpret_cast<Half*>(to), noisy, lanes);
    } else {
      static_assert(std::is_same_v<T, BFloat16>);
      store_shorts(to, x == x ? (Words(x) + (noise >> 16)) >> 16 : Words{} + 0x7fc0, lanes);
    }
  }
};

// Every 8-bit float: they differ in the exponent's width and bias, and in which codes are NaN.
struct Fp8Codec {
  static constexpr int kBits = 8;
  static constexpr bool kIsScaled = false;

  explicit Fp8Codec(const Feature& feature) {
    const bool is_fn = feature.format == RowFormat::e4m3fn;
    const bool is_fnuz = feature.format == RowFormat::e4m3fnuz;
    const bool is_chosen = feature.format == RowFormat::fp8;
    mantissa_bits = is_chosen ? 7 - feature.exponent_bits : 3;
    bias = is_chosen ? feature.exponent_bias : is_fnuz ? 8 : 7;
    nan_mask = is_fn ? 0x7f : 0xff;
    nan_code = is_fn ? 0x7f : is_fnuz ? 0x80 : 0x100;
    top_code = is_fn ? 0x7e : 0x7f;
    smallest = std::bit_cast<float>((128 - bias - mantissa_bits) << 23);
    largest = std::bit_cast<float>((top_code << (23 - mantissa_bits)) + ((127 - bias) << 23));
  }

  template <class Lanes>
  FBGEMM_INLINE Floats decode(const uint8_t* from, Lanes lanes) const {
    const Ints code = round_to_ints(load_codes<8>(from, lanes)), size = code & 0x7f;
    const Floats normal = Floats((size << (23 - mantissa_bits)) + ((127 - bias) << 23));
    const Floats value = size < (1 << mantissa_bits) ? to_floats(size) * smallest : normal;
    return (code & nan_mask) == nan_code ? splat(NAN)
                                         : Floats(Words(value) | (Words(code) << 24 & kSignBit));
  }

  template <class Lanes>
  FBGEMM_INLINE void encode(uint8_t* to, Floats x, Lanes lanes) const {
    store_codes<8>(to, codes_of(x, Floats{}), lanes);
  }

  template <class Lanes>
  FBGEMM_INLINE void encode(uint8_t* to, Floats x, Words noise, Lanes lanes) const {
    constexpr float kCentre = 0.5f - 0.5f / (1 << kNoiseBits);
    store_codes<8>(to, codes_of(x, noise_below(1, noise) - kCentre), lanes);
  }

  // Saturates, and rounds to nearest after moving by `nudge` gaps.
  FBGEMM_INLINE Ints codes_of(Floats x, Floats nudge) const {
    const Floats size = min(Floats(Words(x) & ~kSignBit), splat(largest));
    const Ints least = Ints{} + (128 - bias), own = Ints(size) >> 23;
    const Ints exponent = own > least ? own : least;
    const Floats gaps = size * Floats((254 + mantissa_bits - exponent) << 23);
    const Ints magnitude = round_to_ints(gaps + nudge) + ((exponent - least) << mantissa_bits);
    const Ints code = magnitude | Ints(Words(x) >> 24 & 0x80);
    // Where the code of -0 stands for NaN, a negative number that rounds to zero loses its sign.
    return x == x ? (code == nan_code ? Ints{} : code) : Ints{} + (nan_code & 0xff);
  }

  int mantissa_bits, bias, nan_mask, nan_code, top_code;
  float smallest, largest;
};

// decode() gives bare codes, in the order of load_codes(). Scale and bias apply to their sum.
template <int Bits>
struct ScaledCodec {
  static constexpr int kBits = Bits;
  static constexpr bool kIsScaled = true;

  explicit ScaledCodec(const Feature& feature)
      : codes_offset(feature.scale_bias_last ? 0 : feature.scale_bias_bytes),
        scale_offset(feature.scale_bias_last ? code_bytes<Bits>(feature.dim) : 0),
        is_half(feature.scale_bias_bytes == 4) {}

  template <class Lanes>
  FBGEMM_INLINE Floats decode(const uint8_t* from, Lanes lanes) const {
    return load_codes<Bits>(from, lanes);
  }

  // The scale in lane 0 and the bias in lane 1.
  FBGEMM_INLINE Floats scale_and_bias(const uint8_t* row) const {
    if (is_half) [[likely]] {
      return load(reinterpret_cast<const Half*>(row + scale_offset), First(2));
    }
    return load(reinterpret_cast<const float*>(row + scale_offset), First(2));
  }

  int64_t codes_offset, scale_offset;
  bool is_half;
};

// The values of one row, for kernels that do not sum rows.
template <class Codec>
struct Decoder {
  FBGEMM_INLINE void start(const Codec& codec, const uint8_t* row) {
    data = row;
    if constexpr (Codec::kIsScaled) {
      const Floats pair = codec.scale_and_bias(row);
      data += codec.codes_offset, scale = splat(pair[0]), bias = splat(pair[1]);
    }
  }

  // Lanes past the row's end get its bias.
  template <class Lanes>
  FBGEMM_INLINE Floats values(const Codec& codec, int64_t column, Lanes lanes) const {
    const Floats x = codec.decode(data + (column * Codec::kBits >> 3), lanes);
    if constexpr (Codec::kIsScaled)
      return multiply_add(in_column_order<Codec::kBits>(x), scale, bias);
    return x;
  }

  const uint8_t* data;
  Floats scale, bias;
};

// Calls body<Codec>() for a format that is not scaled.
template <class Body>
FBGEMM_INLINE auto with_float_codec(RowFormat format, Body&& body) {
  if (format == RowFormat::fp32) return body.template operator()<FloatCodec<float>>();
  if (format == RowFormat::fp16) return body.template operator()<FloatCodec<Half>>();
  if (format == RowFormat::bf16) return body.template operator()<FloatCodec<BFloat16>>();
  return body.template operator()<Fp8Codec>();
}

template <class Body>
FBGEMM_INLINE auto with_codec(RowFormat format, Body&& body) {
  if (format == RowFormat::int8) return body.template operator()<ScaledCodec<8>>();
  if (format == RowFormat::int4) return body.template operator()<ScaledCodec<4>>();
  if (format == RowFormat::int2) return body.template operator()<ScaledCodec<2>>();
  return with_float_codec(format, body);
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

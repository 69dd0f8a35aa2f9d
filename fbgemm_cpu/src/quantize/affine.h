// The pieces of affine quantization that products share.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "fbgemm_cpu/affine.h"
#include "runtime/dispatch.h"
#include "runtime/row_reader.h"

namespace fbgemm_cpu {

struct CodeRange {
  int32_t lowest = 0, highest = 0;
};

// Both ends are NaN if a value is.
struct ValueRange {
  float low = 0, high = 0;
};

// The parameters of consecutive elements of a row: one pair for all, or a pair for each.
struct RunParameters {
  Quantization shared = {};
  const float* scales = nullptr;
  const int32_t* zero_points = nullptr;
};

// The zero points that `type` allows, which for uint8 and int8 are its codes.
CodeRange code_range(ElementType type, int bits = 8);

// Each of these throws an Error that names the argument.
void check_matrix(const ConstMatrix& matrix, const char* name);
void check_floats(const ConstMatrix& matrix, const char* name);
void check_shape(const ConstMatrix& matrix, const char* name, int64_t rows, int64_t columns);
void check_quantization(Quantization quantization, CodeRange codes, const char* prefix);

constexpr float largest_fp8(ElementType type) {
  return type == ElementType::fp8_e4m3 ? 448 : 57344;
}

// The scale that spreads `span` over `steps` codes. Its inverse is finite.
inline float scale_for(double span, double steps) {
  return span == 0 ? 1 : std::max(static_cast<float>(span / steps), 0x1p-126f);
}

// `values` must be finite and include 0.
inline Quantization asymmetric_quantization(ValueRange values, CodeRange codes) {
  const int steps = codes.highest - codes.lowest;
  const float scale = scale_for(double{values.high} - values.low, steps);
  return {scale, codes.lowest + std::min<int32_t>(std::lrint(-values.low / scale), steps)};
}

// The range of `values` and 0.
FBGEMM_PER_ISA(ValueRange range_with_zero(const float* values, int64_t count));

// encode_run() to uint8, for values that `chosen` was chosen for.
FBGEMM_PER_ISA(void encode_within_range(const float* from, int64_t count, Quantization chosen,
                                        uint8_t* to));

FBGEMM_PER_ISA(void decode_run(const void* from, ElementType type, int64_t count,
                               const RunParameters& parameters, float* to));

FBGEMM_PER_ISA(void encode_run(const float* from, int64_t count, const RunParameters& parameters,
                               CodeRange codes, void* to, ElementType type));

// `from` itself if it holds FP32, or else `buffer`, filled from it.
inline const float* as_floats(const void* from, ElementType type, int64_t count, float* buffer) {
  if (type == ElementType::fp32) return static_cast<const float*>(from);
  FBGEMM_DISPATCH(decode_run)(from, type, count, {}, buffer);
  return buffer;
}

// Gives runs of a matrix's rows, of up to `longest` elements, each valid until the next.
class MatrixReader {
 public:
  MatrixReader(const ConstMatrix& all, int64_t longest)
      : size_(size_of(all.type)),
        reader_(all.data, all.strided, all.rows, all.stride * size_, all.columns * size_,
                longest * size_) {}

  const void* at(int64_t row, int64_t column, int64_t count) {
    return reader_.at(row, column * size_, count * size_);
  }

 private:
  int64_t size_;
  RowReader reader_;
};

// A block of a matrix where it lies, or else gathered.
class DenseBlock : public ConstMatrix {
 public:
  DenseBlock(const ConstMatrix& all, int64_t row, int64_t height, int64_t column, int64_t width)
      : ConstMatrix(all.at(row, column), all.type, height, width, all.stride) {
    if (!all.strided) return;
    const int64_t size = size_of(type);
    char* to = copy_.emplace(height * width * size).data();
    all.strided->gather(data, height, stride * size, width * size, to, width * size);
    data = to, stride = width;
  }

 private:
  std::optional<Scratch<char>> copy_;
};

}  // namespace fbgemm_cpu

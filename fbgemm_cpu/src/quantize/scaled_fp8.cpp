// Quantization to FP8 by a scale taken from the values themselves.
#include "fbgemm_cpu/error.h"
#include "fbgemm_cpu/fp8.h"
#include "quantize/affine.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace fbgemm_cpu {
namespace {

void check_arguments(const ConstMatrix& values, const Matrix& codes, float limit) {
  check_floats(values, "input");
  check_shape(codes, "codes", values.rows, values.columns);
  require(is_fp8(codes.type), "codes must be float8_e4m3fn or float8_e5m2, not ",
          name_of(codes.type));
  require(limit > 0, "scale_ub must be positive, not ", limit);
}

// Calls body(row, its values in FP32) for the first `rows` rows.
template <class Body>
void for_each_row(const ConstMatrix& values, int64_t rows, const Body& body) {
  parallel_ranges(rows, 4 * values.columns, [&](int64_t begin, int64_t end) {
    const Scratch<float> buffer(values.type == ElementType::fp32 ? 0 : values.columns);
    MatrixReader reader(values, values.columns);
    for (int64_t row = begin; row < end; ++row) {
      body(row, as_floats(reader.at(row, 0, values.columns), values.type, values.columns,
                          buffer.data()));
    }
  });
}

float largest_size(const float* values, int64_t count) {
  const ValueRange range = FBGEMM_DISPATCH(range_with_zero)(values, count);
  return std::max(-range.low, range.high);
}

// NaN if there is no finite one.
float fp8_scale(float size, float limit, ElementType type) {
  const float largest = largest_fp8(type), bounded = std::min(size, limit);
  return std::isfinite(bounded) ? std::max(bounded / largest, 1 / (512 * largest)) : NAN;
}

void encode(const float* values, float scale, const Matrix& codes, int64_t row) {
  FBGEMM_DISPATCH(encode_run)(values, codes.columns, {{scale}}, {}, codes.at(row), codes.type);
}

}  // namespace

void quantize_fp8_rows(ConstMatrix values, Matrix codes, std::span<float> scales, float limit) {
  check_arguments(values, codes, limit);
  require(std::ssize(scales) == values.rows, "scale must have ", values.rows, " entries, not ",
          scales.size());
  for_each_row(values, values.rows, [&](int64_t row, const float* floats) {
    const float scale = fp8_scale(largest_size(floats, values.columns), limit, codes.type);
    encode(floats, scale, codes, row);
    scales[row] = std::isnan(scale) ? 1 : scale;
  });
}

float quantize_fp8_tensor(ConstMatrix values, Matrix codes, int64_t measured_rows, float limit) {
  check_arguments(values, codes, limit);
  require(measured_rows >= 0 && measured_rows <= values.rows, "bs must be in [0, ", values.rows,
          "], not ", measured_rows);
  const Scratch<float> sizes(measured_rows);
  for_each_row(values, measured_rows, [&](int64_t row, const float* floats) {
    sizes[row] = largest_size(floats, values.columns);
  });
  const float scale = fp8_scale(largest_size(sizes.data(), measured_rows), limit, codes.type);
  for_each_row(values, values.rows,
               [&](int64_t row, const float* floats) { encode(floats, scale, codes, row); });
  return std::isnan(scale) ? 1 : scale;
}

}  // namespace fbgemm_cpu

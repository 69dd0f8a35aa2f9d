/// \file
/// Rowwise quantization, in FBGEMM's byte layouts.
#pragma once

#include <cstdint>

#include "fbgemm_cpu/types.h"

namespace fbgemm_cpu {

/// A row of unsigned codes, packed from the low bits up, with a scale and a bias of its own.
/// A value is `code * scale + bias`.
struct RowwiseFormat {
  int64_t bits;          ///< 2, 4 or 8.
  bool half_scale_bias;  ///< FP16 scale and bias rather than FP32, which only 8 bits may have.
  bool scale_bias_last;  ///< Whether they follow the codes rather than lead them.

  /// The bytes of a row of `columns` values. Throws Error unless they fill whole bytes.
  int64_t row_bytes(int64_t columns) const;

  /// The values in a row of `bytes` bytes. Throws Error if the scale and bias do not fit.
  int64_t columns(int64_t bytes) const;
};

/// Quantizes a row-major [rows, columns] matrix to [rows, format.row_bytes(columns)] bytes.
///
/// Each row's codes span its own minimum and maximum, or the pair that `min_max` ([rows, 2],
/// optional) gives for it. A row that holds a NaN decodes as NaN.
void quantize_rowwise(const void* input, FloatType input_type, int64_t rows, int64_t columns,
                      const float* min_max, RowwiseFormat format, uint8_t* output);

/// The inverse of quantize_rowwise().
void dequantize_rowwise(const uint8_t* input, int64_t rows, int64_t columns, RowwiseFormat format,
                        void* output, FloatType output_type);

}  // namespace fbgemm_cpu

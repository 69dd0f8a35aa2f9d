/// \file
/// Products with weights that are packed once: `output = input * weightsᵀ + bias`.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "fbgemm_cpu/affine.h"
#include "fbgemm_cpu/matrix.h"

namespace fbgemm_cpu {

/// How packed weights are stored. The numbers are part of the stored format.
enum class WeightFormat {
  int8 = 0,  ///< Signed bytes, with a scale and a zero point for each output.
  int4 = 1,  ///< 4-bit codes, with a scale and an offset for each group of an output's inputs.
  fp16 = 2,  ///< IEEE binary16.
  bf16 = 3,  ///< bfloat16.
};

/// How PackedWeights::from_floats() rounds.
struct PackOptions {
  WeightFormat format = WeightFormat::int8;  ///< The stored type.
  bool per_channel = true;  ///< int8 alone may have one scale for all outputs, not one for each.
  int64_t group_size = 0;   ///< int4 alone: a multiple of 8 up to 1024. 0 means 32.
};

/// The sizes of packed weights.
struct WeightShape {
  WeightFormat format;  ///< The stored type.
  int64_t outputs;      ///< N, below 2^31.
  int64_t inputs;       ///< K, below 2^31.
  int64_t group_size;   ///< The inputs to a group for int4, or else 0.
};

/// An immutable [outputs, inputs] matrix in the order in which the kernels read it.
///
/// The bytes are the same on every machine, and carry a version and a checksum. Copies share them,
/// and any number of threads may multiply by them at once.
class PackedWeights {
 public:
  /// Rounds and packs FP32, FP16 or BF16 weights. Throws Error for one that the format cannot hold.
  static PackedWeights from_floats(ConstMatrix weights, const PackOptions& options = {});

  /// Packs int8 codes, which have one scale and zero point in all or one for each output.
  static PackedWeights from_codes(ConstMatrix codes, const QuantizationGrid& grid);

  /// Copies what bytes() gave. Throws Error if it is damaged.
  static PackedWeights load(std::span<const uint8_t> bytes);

  /// Uses `bytes` where they lie, so they must outlive the result. Only the header and the size
  /// are checked, which is enough to keep products within the bytes; verify() checks the rest.
  static PackedWeights view(std::span<const uint8_t> bytes);

  /// Throws Error unless the checksum holds.
  void verify() const;

  /// The stored form.
  std::span<const uint8_t> bytes() const { return bytes_; }

  /// The format and sizes.
  const WeightShape& shape() const { return shape_; }

  /// Whether any int8 output has a zero point other than 0.
  bool has_zero_points() const { return has_zero_points_; }

  /// How many lines of int8 codes no input can take beyond 16-bit sums: 4, 2, or 0 if fewer or not
  /// measured. x86 without VNNI multiplies such weights about 1.4 times as fast, to the same bits.
  int headroom() const { return headroom_; }

  /// Reads the codes to find headroom().
  void measure_headroom();

 private:
  friend class WeightWriter;
  PackedWeights() = default;

  std::shared_ptr<const void> owner_;
  std::span<const uint8_t> bytes_;
  WeightShape shape_{};
  bool has_zero_points_ = false;
  int headroom_ = 0;
};

/// What a product does before and after it sums.
struct GemmOptions {
  Quantization input = {};           ///< What a uint8 input's codes stand for.
  Quantization output = {};          ///< What a uint8 output's codes stand for.
  bool dynamic = false;              ///< Narrows a float input to suit int8 or bf16 weights.
  std::span<const float> bias = {};  ///< One for each output, or none.
  std::span<const int32_t> integer_bias = {};  ///< The same, added to a uint8 input's sums.
  bool relu = false;                           ///< Replaces negative results with 0.
};

/// Multiplies `input` [M, K] by `weights` [N, K] into `output` [M, N], which must not overlap it.
///
/// | Input | Weights | Arithmetic | Output |
/// |---|---|---|---|
/// | uint8 | int8 | Exact, in int32 | int32 (unscaled), uint8 or float |
/// | float, `dynamic` | int8 | Exact, in int32 | uint8 or float |
/// | float, `dynamic` | bf16 | BF16 operands, summed in FP32 | uint8 or float |
/// | float | any | FP32 | uint8 or float |
///
/// "Float" is FP32, FP16 or BF16. So that int32 cannot overflow, integer arithmetic takes a K of
/// at most 65,793, or 33,025 if the weights have zero points. Bad arguments throw Error.
void gemm(ConstMatrix input, const PackedWeights& weights, Matrix output,
          const GemmOptions& options = {});

}  // namespace fbgemm_cpu

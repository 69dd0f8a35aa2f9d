/// \file
/// Lookups in many embedding tables at once.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "fbgemm_cpu/types.h"

namespace fbgemm_cpu {

/// How a table stores its rows. The codes are those of FBGEMM's `SparseType`.
enum class RowFormat : int64_t {
  fp32 = 0,
  fp16 = 1,
  int8 = 2,  ///< Unsigned codes with a scale and a bias for each row, as are int4 and int2.
  int4 = 3,
  int2 = 4,
  bf16 = 5,
  fp8 = 6,  ///< A sign, a chosen exponent width and bias, and no infinity or NaN.
  e4m3fn = 8,
  e4m3fnuz = 9,
};

/// One input feature, and the table that it reads.
struct Feature {
  int64_t table;                 ///< Tables count from 0. Several features may share one.
  int64_t offset;                ///< The table's first byte in the weights.
  int64_t rows;                  ///< The table's height.
  int64_t dim;                   ///< The values in a row, from 1 up.
  int64_t stride;                ///< The bytes from one row to the next.
  RowFormat format;              ///< How a row is stored.
  int64_t exponent_bits = 4;     ///< For RowFormat::fp8: 1 to 7.
  int64_t exponent_bias = 7;     ///< For RowFormat::fp8.
  int64_t scale_bias_bytes = 4;  ///< For integer codes: 4 for two FP16 numbers, 8 for two FP32.
  int64_t scale_bias_last = 0;   ///< For integer codes: 1 if the pair follows them, 0 if it leads.

  /// The bytes of a row, without padding.
  int64_t row_bytes() const;

  /// Whether all fields are equal.
  bool operator==(const Feature&) const = default;
};

/// How the rows of a bag are combined.
enum class Pooling : int64_t {
  sum = 0,
  mean = 1,
  none = 2,  ///< Each index gives one output row. All tables must have the same `dim`.
};

/// What an index or offset that is out of range does. It never reaches memory.
enum class Bounds {
  refuse,         ///< Throws Error.
  refuse_unsafe,  ///< The same, but the last offset may fall short of the indices.
  repair,         ///< A bad index reads row 0, and offsets are clamped.
};

/// Consecutive bags of one feature, and the place of their pooled vectors.
struct Block {
  int64_t feature;  ///< Its position in Batch::features.
  int64_t bags;     ///< How many bags.
  int64_t start;    ///< The element of the output, or its gradient, where the first vector starts.
  int64_t stride;   ///< The elements from one vector to the next.
};

/// The lookups of one step. Bag `b` holds `indices[offsets[b]]` up to `indices[offsets[b + 1]]`.
///
/// Without `blocks`, the F features take B bags each, in turn, and pool into [B, sum of dims].
struct Batch {
  std::span<const Feature> features;      ///< At least one.
  Integers indices;                       ///< Row numbers.
  Integers offsets;                       ///< One more than there are bags.
  const float* sample_weights = nullptr;  ///< A factor for each index, if given.
  Pooling pooling = Pooling::sum;         ///< How bags are combined.
  Bounds bounds = Bounds::refuse;         ///< What bad indices and offsets do.
  bool skip_pruned = false;               ///< Whether an index of -1 is skipped, or refused.
  std::span<const Block> blocks = {};     ///< All bags in order, where batch sizes vary.
  bool blocks_may_overlap = false;        ///< As they do in a gradient that repeats one row.
};

/// What Bounds::repair did.
struct Repairs {
  int64_t count = 0;  ///< The indices and bags that were repaired.
  std::string first;  ///< Says which was the first, and what was wrong with it.
};

/// A contiguous array of floating-point numbers.
template <class Data>
struct BasicFloatArray {
  Data* data = nullptr;              ///< The first element.
  int64_t size = 0;                  ///< The number of elements.
  FloatType type = FloatType::fp32;  ///< The elements' type.
};
using FloatArray = BasicFloatArray<void>;             ///< One that may be written.
using ConstFloatArray = BasicFloatArray<const void>;  ///< One that is only read.

/// Looks up and pools a batch, in FP32. The result is the same for any number of threads.
Repairs lookup(std::span<const uint8_t> weights, const Batch& batch, FloatArray output);

/// As lookup() with Pooling::none, but copies each row's bytes as they are stored.
Repairs lookup_stored(std::span<const uint8_t> weights, const Batch& batch,
                      std::span<uint8_t> output);

/// Checks a batch without looking it up, and makes the repairs in place.
/// `indices` and `offsets` are the arrays that `batch` points to.
Repairs repair(const Batch& batch, void* indices, void* offsets);

/// Overwrites row `rows[i]` of the table of feature `features[i]`, for each i in order.
///
/// `data` holds the new rows end to end, each of its table's `stride`. Nothing is written unless
/// all are in range. A lookup on another thread sees all of the new rows or none.
void write_rows(std::span<uint8_t> weights, std::span<const Feature> layout, Integers features,
                Integers rows, std::span<const uint8_t> data);

}  // namespace fbgemm_cpu

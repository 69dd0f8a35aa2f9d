#include "embedding/layout.h"

#include <algorithm>

#include "fbgemm_cpu/error.h"

namespace fbgemm_cpu {
namespace {

// Far above any real table, and low enough that no sum of widths overflows.
constexpr int64_t kMaxDim = int64_t{1} << 31;

int64_t bits_of(RowFormat format) {
  constexpr int kBits[] = {32, 16, 8, 4, 2, 16, 8, 0, 8, 8};
  const auto code = static_cast<uint64_t>(format);
  require(code < std::size(kBits) && kBits[code], "a row format's code is 0 to 6, 8 or 9, not ",
          static_cast<int64_t>(format));
  return kBits[code];
}

void check_format(const Feature& feature) {
  if (feature.format == RowFormat::fp8) {
    require(feature.exponent_bits >= 1 && feature.exponent_bits <= 7,
            "fp8_exponent_bits must be 1 to 7, not ", feature.exponent_bits);
    // Every code must stand for a normal FP32 number or zero.
    const int64_t least = (int64_t{1} << feature.exponent_bits) - 128;
    require(feature.exponent_bias >= least && feature.exponent_bias <= 120,
            "fp8_exponent_bias must be ", least, " to 120, not ", feature.exponent_bias);
  } else if (is_scaled(feature.format)) {
    require(feature.scale_bias_bytes == 4 || feature.scale_bias_bytes == 8,
            "a row's scale and bias take 4 or 8 bytes, not ", feature.scale_bias_bytes);
  }
}

}  // namespace

int64_t Feature::row_bytes() const {
  return (dim * bits_of(format) + 7) / 8 + (is_scaled(format) ? scale_bias_bytes : 0);
}

void check_layout(std::span<const Feature> features, int64_t weight_bytes) {
  require(!features.empty(), "there must be at least one feature");
  for (const Feature& feature : features) {
    require(feature.dim >= 1 && feature.dim <= kMaxDim, "table ", feature.table,
            " has a dimension of ", feature.dim, ", outside [1, ", kMaxDim, "]");
    check_format(feature);
    require(feature.stride >= feature.row_bytes(), "table ", feature.table, " has rows of ",
            feature.row_bytes(), " bytes, but a stride of ", feature.stride);
    int64_t bytes = 0;
    require(feature.rows >= 0 && feature.offset >= 0 && feature.offset <= weight_bytes &&
                !__builtin_mul_overflow(feature.rows, feature.stride, &bytes) &&
                bytes <= weight_bytes - feature.offset,
            "table ", feature.table, " has ", feature.rows, " rows of ", feature.stride,
            " bytes from byte ", feature.offset, ", but the weights have ", weight_bytes, " bytes");
  }
}

StackedTables::StackedTables(std::span<const Feature> features, bool is_pool)
    : tables_(features.size()) {
  const int64_t most = features.size();
  std::fill_n(tables_.data(), most, StackedTable{});
  for (const Feature& feature : features) {
    require(feature.table >= 0 && feature.table < most, "a feature reads table ", feature.table,
            ", outside [0, ", most, ")");
    const Feature*& known = tables_[feature.table].feature;
    require(!known || *known == feature, "the features of table ", feature.table,
            " describe it differently");
    known = &feature;
    count = std::max(count, feature.table + 1);
    widest = std::max(widest, feature.dim);
  }
  int64_t end = 0;
  for (int64_t table = 0; table < count; ++table) {
    const Feature* feature = tables_[table].feature;
    require(feature, "no feature reads table ", table);
    require(!is_scaled(feature->format), "table ", table,
            " holds integer codes, which cannot be trained");
    if (is_pool) {
      const Feature& first = features[0];
      require(feature->offset == first.offset && feature->rows == first.rows &&
                  feature->stride == first.stride && feature->format == first.format,
              "the tables of a pool must have the same slots, but table ", table, " differs");
      tables_[table] = {feature, 0, 0, widest};
      rows = first.rows;
      values = rows * widest;
      continue;
    }
    require(feature->offset >= end, "table ", table, " starts at byte ", feature->offset,
            ", but the one before it ends at ", end);
    end = feature->offset + feature->rows * feature->stride;
    tables_[table] = {feature, rows, values, feature->dim};
    rows += feature->rows;
    values += feature->rows * feature->dim;
  }
}

}  // namespace fbgemm_cpu

#include "quantize/affine.h"

#include <array>
#include <vector>

#include "fbgemm_cpu/error.h"
#include "runtime/parallel.h"

namespace fbgemm_cpu {
namespace {

// Values pass through a buffer of this many floats, which stays in the first-level cache.
constexpr int64_t kChunk = 2048;
constexpr float kOne[] = {1};

// Where the entries of a grid fall on a matrix.
struct Tiling {
  int64_t group_size, groups, grid_rows;

  Tiling(const ConstMatrix& matrix, int64_t wanted_group_size, int64_t entries) {
    require(wanted_group_size >= 0, "group_size must not be negative, but is ", wanted_group_size);
    group_size = wanted_group_size ? wanted_group_size : std::max<int64_t>(matrix.columns, 1);
    groups = wanted_group_size ? divide_up(matrix.columns, group_size) : 1;
    grid_rows = groups ? entries / groups : 0;
    const bool fits = entries == 0
                          ? matrix.rows == 0 || matrix.columns == 0
                          : grid_rows > 0 && entries % groups == 0 && matrix.rows % grid_rows == 0;
    require(fits, "scale has ", entries, " entries, which do not tile ", matrix.rows, " rows of ",
            groups, " groups");
  }
};

// A checked grid.
class Grid {
 public:
  Grid(const ConstMatrix& matrix, const QuantizationGrid& grid, CodeRange codes)
      : grid_(grid), tiling_(matrix, grid.group_size, std::ssize(grid.scales)) {
    require(grid.zero_points.empty() || grid.zero_points.size() == grid.scales.size(),
            "zero_point has ", grid.zero_points.size(), " entries, but scale has ",
            grid.scales.size());
    for (size_t i = 0; i < grid.scales.size(); ++i) check_quantization(entry(i), codes, "");
  }

  // Calls body(column, count, parameters) on the runs that make up columns [begin, end) of a row.
  template <class Body>
  void for_each_run(int64_t row, int64_t begin, int64_t end, Body body) const {
    const int64_t size = tiling_.group_size;
    int64_t i = row % tiling_.grid_rows * tiling_.groups + begin / size;
    if (size == 1) {
      const int32_t* zero_points = grid_.zero_points.empty() ? nullptr : &grid_.zero_points[i];
      return body(begin, end - begin, {{}, &grid_.scales[i], zero_points});
    }
    for (int64_t left = size - begin % size; begin < end; left = size) {
      const int64_t count = std::min(left, end - begin);
      body(begin, count, {entry(i++)});
      begin += count;
    }
  }

 private:
  Quantization entry(size_t i) const {
    return {grid_.scales[i], grid_.zero_points.empty() ? 0 : grid_.zero_points[i]};
  }

  QuantizationGrid grid_;
  Tiling tiling_;
};

void check_codes(ElementType type) {
  require(size_of(type) == 1, "codes must be uint8, int8 or FP8, not ", name_of(type));
}

void transform(const ConstMatrix& input, const QuantizationGrid& input_grid, const Matrix& output,
               const QuantizationGrid& output_grid, int bits = 8) {
  check_matrix(input, "input");
  check_shape(output, "output", input.rows, input.columns);
  const CodeRange codes = code_range(output.type, bits);
  const Grid from(input, input_grid, code_range(input.type)), to(output, output_grid, codes);
  const auto decode = FBGEMM_DISPATCH(decode_run);
  const auto encode = FBGEMM_DISPATCH(encode_run);
  const int64_t chunks = divide_up(input.columns, kChunk);
  const int64_t chunk_bytes = 4 * std::min(input.columns, kChunk);
  parallel_ranges(input.rows * chunks, chunk_bytes, [&](int64_t first, int64_t last) {
    alignas(64) float buffer[kChunk];
    MatrixReader reader(input, kChunk);
    for (int64_t chunk = first; chunk < last; ++chunk) {
      const int64_t row = chunk / chunks, begin = chunk % chunks * kChunk;
      const int64_t end = std::min(input.columns, begin + kChunk);
      const bool in_place = output.type == ElementType::fp32;
      float* decoded = in_place ? static_cast<float*>(output.at(row, begin)) : buffer;
      const float* values = decoded;
      const auto* given = static_cast<const char*>(reader.at(row, begin, end - begin));
      if (input.type == ElementType::fp32 && !in_place) {
        values = reinterpret_cast<const float*>(given);
      } else {
        from.for_each_run(row, begin, end, [&](int64_t at, int64_t count, RunParameters run) {
          decode(given + (at - begin) * size_of(input.type), input.type, count, run,
                 decoded + (at - begin));
        });
      }
      if (in_place) continue;
      to.for_each_run(row, begin, end, [&](int64_t at, int64_t count, RunParameters run) {
        encode(values + (at - begin), count, run, codes, output.at(row, at), output.type);
      });
    }
  });
}

// Widens `range` to take in `other`. A NaN stays.
void merge(ValueRange& range, ValueRange other) {
  range.low = other.low < range.low || other.low != other.low ? other.low : range.low;
  range.high = std::max(range.high, other.high);
}

}  // namespace

const char* name_of(ElementType type) {
  constexpr std::array kNames = {"float32",     "float16", "bfloat16", "float8_e4m3fn",
                                 "float8_e5m2", "uint8",   "int8",     "int32"};
  return static_cast<size_t>(type) < kNames.size() ? kNames[static_cast<size_t>(type)] : "unknown";
}

CodeRange code_range(ElementType type, int bits) {
  const bool is_byte = type == ElementType::uint8 || type == ElementType::int8;
  require(bits >= 2 && bits <= 8, "bits must be 2 to 8, not ", bits);
  require(is_byte || bits == 8, "bits must be 8 for ", name_of(type), ", not ", bits);
  if (!is_byte) return {};
  const int lowest = type == ElementType::int8 ? -(1 << (bits - 1)) : 0;
  return {lowest, lowest + (1 << bits) - 1};
}

void check_matrix(const ConstMatrix& matrix, const char* name) {
  require(matrix.type >= ElementType::fp32 && matrix.type <= ElementType::int32, name,
          " has an unknown element type");
  int64_t elements = 0;
  require(matrix.rows >= 0 && matrix.columns >= 0 && matrix.stride >= matrix.columns &&
              !__builtin_mul_overflow(matrix.rows, matrix.stride, &elements) &&
              elements < int64_t{1} << 60,
          name, " cannot have shape [", matrix.rows, ", ", matrix.columns, "] with a stride of ",
          matrix.stride);
  require(matrix.data || matrix.rows == 0 || matrix.columns == 0, name, " is a null pointer");
}

void check_floats(const ConstMatrix& matrix, const char* name) {
  check_matrix(matrix, name);
  require(is_float(matrix.type), name, " must be float32, float16 or bfloat16, not ",
          name_of(matrix.type));
}

void check_shape(const ConstMatrix& matrix, const char* name, int64_t rows, int64_t columns) {
  check_matrix(matrix, name);
  require(matrix.rows == rows && matrix.columns == columns, name, " must have shape [", rows, ", ",
          columns, "], not [", matrix.rows, ", ", matrix.columns, "]");
}

void check_quantization(Quantization quantization, CodeRange codes, const char* prefix) {
  require(std::isnormal(quantization.scale) && quantization.scale > 0, prefix,
          "scale must be finite and positive (at least 2^-126), not ", quantization.scale);
  require(quantization.zero_point >= codes.lowest && quantization.zero_point <= codes.highest,
          prefix, "zero_point must be in [", codes.lowest, ", ", codes.highest, "], not ",
          quantization.zero_point);
}

Quantization choose_quantization(float low, float high, const CodeOptions& codes) {
  check_codes(codes.type);
  const CodeRange range = code_range(codes.type, codes.bits);
  require(std::isfinite(low) && std::isfinite(high) && low <= high,
          "values must span a finite range, not [", low, ", ", high, "]");
  const float size = std::max(-low, high);
  if (is_fp8(codes.type)) return {scale_for(size, largest_fp8(codes.type)), 0};
  const int steps = (range.highest - range.lowest) / 2;
  if (codes.symmetric) return {scale_for(size, steps), range.highest - steps};
  return asymmetric_quantization({std::min(low, 0.0f), std::max(high, 0.0f)}, range);
}

void choose_quantization(ConstMatrix values, const CodeOptions& codes, int64_t group_size,
                         std::span<float> scales, std::span<int32_t> zero_points) {
  check_floats(values, "values");
  choose_quantization(0, 0, codes);  // checks the options, even if the grid is empty
  require(zero_points.size() == scales.size(), "zero_point has ", zero_points.size(),
          " entries, but scale has ", scales.size());
  const Tiling tiling(values, group_size, std::ssize(scales));
  const auto measure = FBGEMM_DISPATCH(range_with_zero);
  // Each task owns some entries of the grid, and walks their rows in order.
  parallel_ranges(
      std::ssize(scales), 4 * values.rows * values.columns / (scales.size() | 1),
      [&](int64_t first, int64_t last) {
        alignas(64) float buffer[kChunk];
        MatrixReader reader(values, kChunk);
        std::vector<ValueRange> ranges;
        for (int64_t entry = first; entry < last; entry += std::ssize(ranges)) {
          const int64_t group = entry % tiling.groups, size = tiling.group_size;
          ranges.assign(std::min(last - entry, tiling.groups - group), {});
          const int64_t begin = group * size;
          const int64_t end = std::min(values.columns, begin + std::ssize(ranges) * size);
          for (int64_t row = entry / tiling.groups; row < values.rows; row += tiling.grid_rows) {
            for (int64_t at = begin; at < end; at += kChunk) {
              const int64_t count = std::min(kChunk, end - at);
              const float* x = as_floats(reader.at(row, at, count), values.type, count, buffer);
              ValueRange* range = &ranges[(at - begin) / size];
              for (int64_t i = 0, left = size - at % size; i < count; i += left, left = size) {
                left = std::min(left, count - i);
                merge(*range++, left == 1 ? ValueRange{x[i], x[i]} : measure(x + i, left));
              }
            }
          }
          for (size_t i = 0; i < ranges.size(); ++i) {
            const Quantization chosen = choose_quantization(ranges[i].low, ranges[i].high, codes);
            scales[entry + i] = chosen.scale;
            zero_points[entry + i] = chosen.zero_point;
          }
        }
      });
}

void quantize(ConstMatrix values, const QuantizationGrid& grid, Matrix codes, int bits) {
  check_floats(values, "values");
  check_codes(codes.type);
  transform(values, {kOne}, codes, grid, bits);
}

void dequantize(ConstMatrix codes, const QuantizationGrid& grid, Matrix values) {
  require(!is_float(codes.type), "codes must be integers or FP8, not ", name_of(codes.type));
  check_floats(values, "values");
  transform(codes, grid, values, {kOne});
}

void requantize(ConstMatrix input, const QuantizationGrid& input_grid, Matrix output,
                const QuantizationGrid& output_grid) {
  require(!is_float(input.type), "codes must be integers or FP8, not ", name_of(input.type));
  check_codes(output.type);
  transform(input, input_grid, output, output_grid);
}

void convert(ConstMatrix input, Matrix output) {
  for (const ElementType type : {input.type, output.type}) {
    require(is_float(type) || is_fp8(type), "only floats convert without a scale, not ",
            name_of(type));
  }
  transform(input, {kOne}, output, {kOne});
}

}  // namespace fbgemm_cpu

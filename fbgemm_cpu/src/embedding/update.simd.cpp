#include <algorithm>
#include <tuple>

#include "embedding/codecs.h"
#include "embedding/kernels.h"
#include "embedding/optimizers.h"

namespace fbgemm_cpu::FBGEMM_ISA {
namespace {

// A narrow row is updated in an FP32 copy, so that each optimizer is compiled once for all formats.
class NarrowRows {
 public:
  NarrowRows(const Feature& feature, bool is_stochastic)
      : format_(feature.format),
        dim_(feature.dim),
        is_stochastic_(is_stochastic),
        codecs_(feature, feature, feature) {}

  [[gnu::noinline]] void widen(const uint8_t* row, float* values) const {
    with_own_codec([=, dim = dim_]<class Codec>(const Codec codec) FBGEMM_INLINE_LAMBDA {
      for_each_vector(dim, [&](int64_t column, auto lanes) FBGEMM_INLINE_LAMBDA {
        store(values + column, codec.decode(row + column * (Codec::kBits / 8), lanes));
      });
    });
  }

  [[gnu::noinline]] void narrow(const float* values, uint8_t* row, uint64_t noise_key) const {
    rewrite(row, noise_key, [=](auto&, const uint8_t*, int64_t column, auto) FBGEMM_INLINE_LAMBDA {
      return load(values + column);
    });
  }

  // Needs no copy, and so one pass in place of three.
  [[gnu::noinline]] void descend(uint8_t* row, const float* gradient, Descent descent,
                                 uint64_t noise_key) const {
    rewrite(row, noise_key,
            [=](auto& codec, const uint8_t* at, int64_t column, auto lanes) FBGEMM_INLINE_LAMBDA {
              return descent(codec.decode(at, lanes), load(gradient + column, lanes));
            });
  }

 private:
  // Column c gets the noise a + b * c, which for random a and b is pairwise independent.
  template <class Values>
  FBGEMM_INLINE void rewrite(uint8_t* row, uint64_t noise_key, Values values) const {
    const uint64_t bits = scramble(noise_key);
    const uint32_t noise_step = bits >> 32;
    Words noise = uint32_t(bits) + lane_numbers() * noise_step;
    const bool is_stochastic = is_stochastic_;
    with_own_codec([&, dim = dim_]<class Codec>(const Codec codec) FBGEMM_INLINE_LAMBDA {
      for_each_vector(dim, [&](int64_t column, auto lanes) FBGEMM_INLINE_LAMBDA {
        uint8_t* at = row + column * (Codec::kBits / 8);
        const Floats x = values(codec, at, column, lanes);
        is_stochastic ? codec.encode(at, x, noise, lanes) : codec.encode(at, x, lanes);
        noise += kLanes * noise_step;
      });
    });
  }

  template <class Body>
  FBGEMM_INLINE void with_own_codec(Body&& body) const {
    if (format_ == RowFormat::fp16) return body(std::get<0>(codecs_));
    format_ == RowFormat::bf16 ? body(std::get<1>(codecs_)) : body(std::get<2>(codecs_));
  }

  RowFormat format_;
  int64_t dim_;
  bool is_stochastic_;
  std::tuple<FloatCodec<Half>, FloatCodec<BFloat16>, Fp8Codec> codecs_;
};

// Past this, a row is not asked for far ahead.
constexpr int64_t kPrefetchBytes = 1024;

// A partial vector waits for every line that a whole one would cover, which on Zen 5 doubles the
// time of a narrow row unless that line was prefetched too.
int64_t bytes_to_prefetch(int64_t dim, int64_t row_bytes) {
  return std::min(divide_up(dim, kLanes) * kLanes * (row_bytes / dim), kPrefetchBytes);
}

// Four sums do not wait for each other, as a single one would on a long row.
FBGEMM_INLINE float squares_of(const float* values, int64_t count) {
  Floats sums[4] = {};
  for (; count >= 4 * kLanes; count -= 4 * kLanes, values += 4 * kLanes) {
#pragma GCC unroll 4
    for (int v = 0; v < 4; ++v) {
      const Floats x = load(values + v * kLanes);
      sums[v] = multiply_add(x, x, sums[v]);
    }
  }
  for_each_vector(count, [&](int64_t column, auto lanes) FBGEMM_INLINE_LAMBDA {
    const Floats x = load(values + column, lanes);
    sums[0] = multiply_add(x, x, sums[0]);
  });
  return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// Fetches the next row and its gradient meanwhile, so that memory is never idle.
[[gnu::noinline]] void descend_wide(const Row row, Descent descent, RowPointer next_row,
                                    RowPointer next_gradient) {
  row.each(FBGEMM_COLUMNS {
    prefetch_line(next_row + 4 * c.column);
    prefetch_line(next_gradient + 4 * c.column);
    c.set_weight(descent(c.weight(), c.gradient()));
  });
}

// A row of the table, with the addresses of its states.
Row first_row(const Step& step, const RowList& list) {
  const StackedTable& table = *list.table;
  const int64_t dim = table.feature->dim;
  Row row{dim, 1.0f / dim, list.workspace + padded(dim)};
  for (int i = 0; i < kStates; ++i) {
    const StateArray& state = step.states[i];
    if (!state.data) continue;
    const int64_t size = size_of(state.type);
    row.state_bases[i] =
        state.data + size * (state.is_rowwise ? table.first_row : table.first_value);
    row.state_strides[i] = size * (state.is_rowwise ? 1 : table.values_per_row);
  }
  return row;
}

template <class Optimizer>
int64_t update_with(const Step& step, const RowList& given) {
  // Local copies cannot be changed by a store, so they stay in registers.
  const RowList list = given;
  const Settings settings = step.settings;
  Row row = first_row(step, list);
  const Feature& feature = *list.table->feature;
  const int64_t stride = feature.stride, bytes = bytes_to_prefetch(row.dim, feature.row_bytes());
  uint8_t* const table = step.weights + feature.offset;

  int64_t state_bytes[kStates];
  for (int i = 0; i < kStates; ++i)
    state_bytes[i] =
        bytes_to_prefetch(row.dim, row.state_strides[i] / list.table->values_per_row * row.dim);
  const auto prefetch = [&](int64_t number) FBGEMM_INLINE_LAMBDA {
    prefetch_bytes(table + number * stride, bytes);
#pragma GCC unroll 4
    for (int i = 0; i < kStates; ++i) {
      const int64_t size = row.state_strides[i];
      if (size == 0) continue;
      const uint8_t* state = row.state_bases[i] + number * size;
      size <= 4 ? prefetch_line(state) : prefetch_bytes(state, state_bytes[i]);
    }
  };
  const int64_t touched = stride + row.state_strides[kMomentum1] + row.state_strides[kMomentum2];
  const int distance = prefetch_distance(2 * touched);
  const bool asks_twice = processor.drops_prefetches && feature.rows > kCachedBytes / touched;
  for (int64_t r = 0; r < std::min<int64_t>(distance, list.count); ++r) prefetch(list.rows[r]);

  const SumGradients sum = gradient_summer(list.gradient_type, row.dim);
  const bool is_plain = list.gradient_type == FloatType::fp32 && !list.weights;
  const int64_t gradient_bytes = bytes_to_prefetch(row.dim, 4 * row.dim);
  const int gradient_distance = prefetch_distance(gradient_bytes);

  const bool is_narrow = feature.format != RowFormat::fp32;
  const bool widens_for_descent = is_narrow && descent_reads_weights(step);
  const NarrowRows narrow_rows(feature, step.stochastic_rounding);
  float *const copy = list.workspace, *const sums = list.workspace + 2 * padded(row.dim);
  const uint64_t noise_key = step.noise_key + list.table->first_row;

  const bool skips_overflow = step.skips_overflow;
  int64_t skipped = 0;
  // In a group, one row's root and division need not wait for those of the row before.
  const int64_t room = padded(row.dim);
  const int64_t group = std::clamp<int64_t>(kGroupFloats / room, 1, kGroupRows);
  for (int64_t first = 0; first < list.count; first += group) {
    const int64_t size = std::min(group, list.count - first), *numbers = list.rows + first;
    if (first % kBurst < group) {
      for (int r = 0; r < kBurst; ++r) prefetch_line(table + numbers[r + distance] * stride);
    }
    struct {
      const float* gradient;  // null for a row that is skipped
      float squares;
      Descent descent;
    } found[kGroupRows];
    const auto turn_to = [&](int64_t r, bool widens) FBGEMM_INLINE_LAMBDA {
      row.number = numbers[r];
      row.gradient = found[r].gradient, row.gradient_squares = found[r].squares;
      uint8_t* stored = table + row.number * stride;
      row.weights = is_narrow ? copy : reinterpret_cast<float*>(stored);
      if (widens) narrow_rows.widen(stored, copy);
      return stored;
    };

    for (int64_t r = 0; r < size; ++r) {
      prefetch(numbers[r + distance]);
      const int64_t begin = list.bounds[first + r], count = list.bounds[first + r + 1] - begin;
      if (is_plain && count == 1) {
        prefetch_bytes(list.gradients[begin + gradient_distance], gradient_bytes);
        found[r].gradient = reinterpret_cast<const float*>(list.gradients[begin]);
      } else {
        const float* weights = list.weights ? list.weights + begin : nullptr;
        sum(list.gradients + begin, weights, count, row.dim, sums + r * room);
        found[r].gradient = sums + r * room;
      }
      found[r].squares = squares_of(found[r].gradient, row.dim);
      if (!std::isfinite(found[r].squares) && skips_overflow) [[unlikely]] {
        ++skipped;
        found[r].gradient = nullptr;
      } else if constexpr (Descends<Optimizer>) {
        turn_to(r, widens_for_descent);
        found[r].descent = Optimizer::apply(row, settings, step);
      }
    }

    for (int64_t r = 0; r < size; ++r) {
      if (asks_twice) prefetch(numbers[r + kSecondDistance / 2]);
      if (!found[r].gradient) [[unlikely]] {
        continue;
      }
      uint8_t* stored = turn_to(r, is_narrow && !Descends<Optimizer>);
      const auto key = [&]() FBGEMM_INLINE_LAMBDA {
        return noise_key + (step.ids ? step.ids[row.number * step.id_stride] : row.number);
      };
      if constexpr (!Descends<Optimizer>) {
        Optimizer::apply(row, settings, step);
        if (is_narrow) narrow_rows.narrow(copy, stored, key());
      } else if (const Descent descent = found[r].descent; is_narrow) {
        narrow_rows.descend(stored, row.gradient, descent, key());
      } else if (row.dim * 4 > kPrefetchBytes) {
        descend_wide(row, descent, table + numbers[r + 1] * stride,
                     list.gradients[list.bounds[first + r + 1]]);
      } else {
        row.each(FBGEMM_COLUMNS { c.set_weight(descent(c.weight(), c.gradient())); });
      }
    }
  }
  return skipped;
}

void write_sums(const Step& step, const RowList& given) {
  const RowList list = given;
  const int64_t dim = list.table->feature->dim;
  float* const table = reinterpret_cast<float*>(step.weights + list.table->feature->offset);
  const SumGradients sum = gradient_summer(list.gradient_type, dim);
  const bool is_plain = list.gradient_type == FloatType::fp32 && !list.weights;
  const int64_t bytes = bytes_to_prefetch(dim, size_of(list.gradient_type) * dim);
  const int distance = prefetch_distance(bytes);
  for (int64_t r = 0; r < list.count; ++r) {
    const int64_t begin = list.bounds[r], count = list.bounds[r + 1] - begin;
    float* const row = table + list.rows[r] * dim;
    prefetch_bytes(list.gradients[begin + distance], bytes);
    const float* from = reinterpret_cast<const float*>(list.gradients[begin]);
    if (!is_plain || count > 1) {
      const float* weights = list.weights ? list.weights + begin : nullptr;
      sum(list.gradients + begin, weights, count, dim, padded(dim) == dim ? row : list.workspace);
      if (padded(dim) == dim) continue;
      from = list.workspace;
    }
    for_each_vector(dim, [&](int64_t column, auto lanes) FBGEMM_INLINE_LAMBDA {
      store(row + column, load(from + column, lanes), lanes);
    });
  }
}

}  // namespace

int64_t update_rows(const Step& step, const RowList& rows) {
  if (step.only_sums) return write_sums(step, rows), 0;
  int64_t skipped = 0;
  with_optimizer(step, [&]<class Optimizer>() { skipped = update_with<Optimizer>(step, rows); });
  return skipped;
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

#include <cmath>
#include <numeric>

#include "fbgemm_cpu/training.h"
#include "tbe_arguments.h"

namespace fbgemm_gpu {
namespace {

using fbgemm_cpu::Optimizer;

// The gradient of a lookup's output. Rows that lie apart, or repeat one, are read where they are.
class Gradient {
 public:
  Gradient(const Tensor& gradient, BatchArguments& arguments) : tensor_(gradient) {
    fbgemm_cpu::Batch& batch = arguments.batch;
    const bool is_pooled = batch.pooling != fbgemm_cpu::Pooling::none;
    const auto [height, width] = arguments.output_shape();
    const bool is_matrix = batch.blocks.empty() || !is_pooled;
    if (is_matrix &&
        (gradient.dim() != 2 || gradient.size(0) != height || gradient.size(1) != width)) {
      fail("gradient has shape ", shape_text(gradient), ", but the output has shape [", height,
           ", ", width, "]");
    }
    if (!is_matrix) require_dims(gradient, "gradient", 1);
    const FloatType type = float_type(gradient, "gradient");
    int64_t stride = width, size = gradient.numel();
    if (is_matrix && !gradient.is_contiguous()) {
      const BagVectors rows(gradient);
      if (is_pooled || rows.stride == width || bag_each_index(batch, width, rows.stride)) {
        tensor_ = rows.tensor, stride = rows.stride, size = rows.size;
      }
    }
    if (stride == width) tensor_ = contiguous(tensor_);
    values = {raw_data(tensor_), size, type};
    batch.blocks_may_overlap = stride != width;
    if (stride == width || !is_pooled) return;
    uint64_t column = 0;
    for (const fbgemm_cpu::Feature& feature : batch.features) {
      blocks_.push_back({std::ssize(blocks_), height, int64_t(column), stride});
      column += feature.dim;
    }
    batch.blocks = blocks_;
  }

  fbgemm_cpu::ConstFloatArray values;

 private:
  // Only bags have places of their own. A batch that needs a repair or an error is left as it is.
  bool bag_each_index(fbgemm_cpu::Batch& batch, int64_t width, int64_t stride) {
    const Integers offsets = batch.offsets;
    const int64_t features = std::ssize(batch.features), count = batch.indices.size;
    if (batch.sample_weights || !batch.blocks.empty() || features == 0 || offsets.size < 2 ||
        (offsets.size - 1) % features || offsets[0] < 0 || offsets[offsets.size - 1] != count) {
      return false;
    }
    const auto rise = [&](const auto* at) { return std::is_sorted(at, at + offsets.size); };
    const auto fits = [&](const fbgemm_cpu::Feature& feature) { return feature.dim == width; };
    if (!offsets.visit(rise) || !std::ranges::all_of(batch.features, fits)) return false;
    for (int64_t i = 0, bags = (offsets.size - 1) / features; i < features; ++i) {
      const int64_t first = offsets[i * bags];
      blocks_.push_back({i, offsets[(i + 1) * bags] - first, first * stride, stride});
    }
    offsets_.resize(count + 1 - offsets[0]);
    std::iota(offsets_.begin(), offsets_.end(), offsets[0]);
    batch.offsets = {offsets_.data(), std::ssize(offsets_), true};
    batch.pooling = fbgemm_cpu::Pooling::sum, batch.blocks = blocks_;
    return true;
  }

  Tensor tensor_;
  std::vector<int64_t> offsets_;
  std::vector<fbgemm_cpu::Block> blocks_;
};

template <class T>
T& only_element(const Tensor& tensor, const char* name, ScalarType dtype) {
  require_dtype(tensor, name, dtype);
  require(tensor.numel() == 1, name, " must have 1 element, not ", tensor.numel());
  return *data<T>(tensor);
}

int64_t code_in(double value, int64_t least, int64_t most, const char* name) {
  require(value >= least && value <= most && value == std::floor(value), name, " must be ", least,
          " to ", most, ", not ", value);
  return static_cast<int64_t>(value);
}

// Reads `settings` in the order of Settings in ops/tbe/_optimizers.py.
Optimizer optimizer_of(const Tensor& settings, const Tensor& learning_rate,
                       const OptionalTensor& step, const OptionalTensor& max_counter) {
  constexpr int64_t kSettings = 28, kSettingsOfFormat1 = 19;
  require_dtype(settings, "settings", ScalarType::Double);
  require(settings.numel() == kSettings || settings.numel() == kSettingsOfFormat1,
          "settings must have ", kSettings, " elements, not ", settings.numel());
  const Tensor dense = contiguous(settings);
  const double* next = data<double>(dense);
  Optimizer o;
  o.rule = fbgemm_cpu::Rule(code_in(*next++, 0, INT32_MAX, "rule"));
  o.decay = fbgemm_cpu::Decay(code_in(*next++, 0, 3, "decay"));
  o.rate_mode = fbgemm_cpu::RateMode(code_in(*next++, -1, 2, "learning_rate_mode"));
  o.stochastic_rounding = *next++ != 0;
  const bool threshold_is_ratio = *next++ != 0;
  for (double* field :
       {&o.eps, &o.weight_decay, &o.max_norm, &o.beta1, &o.beta2, &o.eta, &o.momentum,
        &o.counter_halflife, &o.adjustment_iter, &o.adjustment_ub, &o.tail_id_threshold,
        &o.weight_norm_coefficient, &o.lower_bound, &o.start_iter}) {
    *field = *next++;
  }
  if (settings.numel() == kSettings) {
    o.initial_accumulator_value = *next++;
    o.nesterov = *next++ != 0;
    for (double* field : {&o.ema_beta, &o.ar_alpha, &o.min_shrinkage, &o.ftrl_learning_rate_power,
                          &o.ftrl_beta, &o.ftrl_l1_reg, &o.ftrl_l2_reg}) {
      *field = *next++;
    }
  }
  o.learning_rate = only_element<float>(learning_rate, "learning_rate", ScalarType::Float);
  if (step) o.step = only_element<int64_t>(*step, "step", ScalarType::Long);
  if (max_counter)
    o.max_counter = only_element<float>(*max_counter, "max_counter", ScalarType::Float);
  if (threshold_is_ratio) o.tail_id_threshold = std::floor(o.tail_id_threshold * o.max_counter);
  return o;
}

class State {
 public:
  State(const OptionalTensor& tensor, const char* name) {
    if (!tensor) return;
    const Tensor& dense = target_.emplace(*tensor).dense;
    values = {raw_data(dense), dense.numel(), float_type(dense, name)};
  }

  void commit() {
    if (target_) target_->commit();
  }

  fbgemm_cpu::FloatArray values;

 private:
  std::optional<InPlace> target_;
};

void update(const Tensor& weights, const Tensor& layout, const Tensor& indices,
            const Tensor& offsets, const OptionalTensor& per_sample_weights, int64_t pooling_mode,
            int64_t bounds_check_mode, const OptionalTensor& blocks, const Tensor& gradient,
            const Tensor& settings, const Tensor& learning_rate, const Tensor& rounding,
            const OptionalTensor& step, const OptionalTensor& max_counter,
            const OptionalTensor& momentum1, const OptionalTensor& momentum2,
            const OptionalTensor& prev_iter, const OptionalTensor& row_counter,
            const OptionalTensor& steps, const OptionalTensor& skipped,
            const OptionalTensor& frozen, const OptionalTensor& row_ids) {
  BatchArguments arguments(layout, indices, offsets, per_sample_weights, blocks, pooling_mode,
                           bounds_check_mode);
  const Gradient output_gradient(gradient, arguments);
  Optimizer optimizer = optimizer_of(settings, learning_rate, step, max_counter);
  require_dtype(rounding, "rounding", ScalarType::Long);
  require(rounding.dim() == 1 && rounding.numel() == 2, "rounding must hold a seed and a count");
  InPlace target(weights), generator(rounding);
  uint64_t* seed_and_count = data<uint64_t>(generator.dense);
  optimizer.seed = seed_and_count[0];
  optimizer.skips_overflow = skipped.has_value();
  OptionalTensor flags;
  if (frozen) {
    require_dtype(*frozen, "frozen", ScalarType::Bool);
    optimizer.frozen = {data<const bool>(flags.emplace(contiguous(*frozen))),
                        size_t(frozen->numel())};
  }
  fbgemm_cpu::Progress progress{.updates = &seed_and_count[1]};
  if (steps) progress.steps = &only_element<int64_t>(*steps, "steps", ScalarType::Long);
  if (skipped) progress.skipped = &only_element<int64_t>(*skipped, "skipped", ScalarType::Long);
  State states[] = {{momentum1, "momentum1"},
                    {momentum2, "momentum2"},
                    {prev_iter, "prev_iter"},
                    {row_counter, "row_counter"}};
  fbgemm_cpu::OptimizerState state{states[0].values, states[1].values, states[2].values,
                                   states[3].values};
  OptionalTensor ids;
  if (row_ids) {
    require_dtype(*row_ids, "row_ids", ScalarType::Long);
    require_dims(*row_ids, "row_ids", 2);
    state.ids = {data<const int64_t>(ids.emplace(contiguous(*row_ids))), size_t(row_ids->numel())};
    state.id_stride = row_ids->size(1);
  }
  const int64_t left =
      fbgemm_cpu::update(bytes_of(target.dense, arguments.batch.features), arguments.batch,
                         output_gradient.values, optimizer, state, progress);
  generator.commit();
  target.commit();
  for (State& own : states) own.commit();
  if (left > 0 && left == *progress.skipped) {
    warn("fbgemm: the gradient of " + std::to_string(left) +
         " rows overflowed, so they were left as they are. `skipped_rows` counts later ones.");
  }
}

std::tuple<Tensor, Tensor> row_gradients(const Tensor& layout, const Tensor& indices,
                                         const Tensor& offsets,
                                         const OptionalTensor& per_sample_weights,
                                         int64_t pooling_mode, int64_t bounds_check_mode,
                                         const OptionalTensor& blocks, const Tensor& gradient,
                                         int64_t dim) {
  BatchArguments arguments(layout, indices, offsets, per_sample_weights, blocks, pooling_mode,
                           bounds_check_mode);
  const Gradient output_gradient(gradient, arguments);
  require(dim == arguments.batch.features[0].dim, "dim is ", dim, ", but the tables have ",
          arguments.batch.features[0].dim);
  OptionalTensor rows, sums;
  fbgemm_cpu::row_gradients(arguments.batch, output_gradient.values, [&](int64_t count) {
    rows = empty({count}, ScalarType::Long);
    sums = empty({count, dim}, ScalarType::Float);
    return std::pair(data<int64_t>(*rows), data<float>(*sums));
  });
  return {*rows, *sums};
}

Tensor sample_weight_gradient(const Tensor& weights, const Tensor& layout, const Tensor& indices,
                              const Tensor& offsets, int64_t pooling_mode,
                              int64_t bounds_check_mode, const OptionalTensor& blocks,
                              const Tensor& gradient) {
  BatchArguments arguments(layout, indices, offsets, {}, blocks, pooling_mode, bounds_check_mode);
  const bool is_narrow = float_type(gradient, "gradient") != FloatType::fp32;
  require(arguments.batch.pooling != fbgemm_cpu::Pooling::none,
          "per_sample_weights need a pooling_mode, not NONE");
  const Gradient output_gradient(is_narrow ? contiguous_as(gradient, ScalarType::Float) : gradient,
                                 arguments);
  const Tensor dense = contiguous(weights), output = empty({indices.numel()}, ScalarType::Float);
  fbgemm_cpu::sample_weight_gradients(bytes_of(dense, arguments.batch.features), arguments.batch,
                                      output_gradient.values, data<float>(output));
  return output;
}

Tensor pending_decay(const Tensor& layout, const Tensor& indices, const Tensor& offsets,
                     int64_t bounds_check_mode, const OptionalTensor& blocks,
                     const Tensor& settings, const Tensor& learning_rate, const Tensor& step,
                     const Tensor& prev_iter) {
  const BatchArguments arguments(layout, indices, offsets, {}, blocks, 0, bounds_check_mode);
  const Tensor steps = contiguous(prev_iter), output = empty({indices.numel()}, ScalarType::Float);
  fbgemm_cpu::pending_decay(arguments.batch, optimizer_of(settings, learning_rate, step, {}),
                            {raw_data(steps), steps.numel(), float_type(steps, "prev_iter")},
                            data<float>(output));
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(fbgemm, CPU, m) {
  bind<"_tbe_update", update>(m);
  bind<"_tbe_row_gradients", row_gradients>(m);
  bind<"_tbe_sample_weight_gradient", sample_weight_gradient>(m);
  bind<"_tbe_pending_decay", pending_decay>(m);
}

}  // namespace fbgemm_gpu

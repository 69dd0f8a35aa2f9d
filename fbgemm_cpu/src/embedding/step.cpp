#include "embedding/step.h"

#include "fbgemm_cpu/error.h"

namespace fbgemm_cpu {
namespace {

enum class Shape { absent, rowwise, optional_rowwise, elementwise };
using enum Shape;

// The states of each Rule: momentum1, momentum2, prev_iter, row_counter.
constexpr Shape kShapes[][kStates] = {
    {},                                                    // sgd
    {elementwise},                                         // adagrad
    {rowwise, absent, optional_rowwise},                   // rowwise_adagrad
    {rowwise, absent, rowwise, rowwise},                   // counter
    {rowwise, absent, rowwise, rowwise},                   // cowclip
    {elementwise, elementwise, absent, optional_rowwise},  // adam
    {elementwise, rowwise},                                // partial_rowwise_adam
    {elementwise, elementwise},                            // lamb
    {elementwise, rowwise},                                // partial_rowwise_lamb
    {elementwise},                                         // lars
    {elementwise},                                         // sgd_momentum
    {elementwise},                                         // rmsprop
    {elementwise, elementwise},                            // ftrl
    {rowwise, absent, rowwise},                            // rowwise_rmsprop_ar
};
constexpr const char* kNames[kStates] = {"momentum1", "momentum2", "prev_iter", "row_counter"};

double kept_share(const Optimizer& o) { return 1 - o.learning_rate * o.weight_decay; }

}  // namespace

Settings::Settings(const Optimizer& o)
    : learning_rate(o.learning_rate),
      step(o.step),
      eps(o.eps),
      weight_decay(o.weight_decay),
      max_norm(o.max_norm),
      eta(o.eta),
      momentum(o.momentum),
      beta1(o.beta1),
      beta2(o.beta2),
      one_minus_beta1(1 - o.beta1),
      one_minus_beta2(1 - o.beta2),
      correction1(1 / (1 - std::pow(o.beta1, o.step))),
      correction2(1 / (1 - std::pow(o.beta2, o.step))),
      counter_halflife(o.counter_halflife),
      adjustment_iter(o.adjustment_iter),
      adjustment_ub(o.adjustment_ub),
      tail_id_threshold(o.tail_id_threshold),
      max_counter(o.max_counter),
      weight_norm_coefficient(o.weight_norm_coefficient),
      lower_bound(o.lower_bound),
      initial_accumulator_value(o.initial_accumulator_value),
      ema_beta(o.ema_beta),
      one_minus_ema_beta(1 - o.ema_beta),
      ar_alpha(o.ar_alpha),
      min_shrinkage(o.min_shrinkage),
      ftrl_learning_rate_power(o.ftrl_learning_rate_power),
      ftrl_beta(o.ftrl_beta),
      ftrl_l1_reg(o.ftrl_l1_reg),
      ftrl_l2_reg(o.ftrl_l2_reg),
      kept(kept_share(o)),
      nesterov(o.nesterov),
      decay(o.decay),
      rate_mode(o.rate_mode) {}

bool decays_globally(const Optimizer& o) { return o.step >= o.start_iter && o.weight_decay > 0; }

Step::Step(uint8_t* weights, const StackedTables& tables, const Optimizer& optimizer,
           const OptimizerState& state)
    : weights(weights),
      rule(optimizer.rule),
      settings(optimizer),
      stochastic_rounding(optimizer.stochastic_rounding),
      skips_overflow(optimizer.skips_overflow),
      frozen(optimizer.frozen),
      noise_key(scramble(scramble(optimizer.seed) + optimizer.updates)),
      ids(state.ids.empty() ? nullptr : state.ids.data()),
      id_stride(state.id_stride) {
  require(!ids || (id_stride > 0 && std::ssize(state.ids) / id_stride == tables.rows),
          "row_ids must have ", tables.rows, " rows");
  require(static_cast<uint64_t>(rule) < std::size(kShapes), "an optimizer's code is 0 to ",
          std::size(kShapes) - 1, ", not ", static_cast<int64_t>(rule));
  require(frozen.empty() || std::ssize(frozen) == tables.count, "frozen has ", frozen.size(),
          " elements, but there are ", tables.count, " tables");
  const FloatArray given[] = {state.momentum1, state.momentum2, state.prev_iter, state.row_counter};
  for (int i = 0; i < kStates; ++i) {
    const Shape shape = kShapes[static_cast<int>(rule)][i];
    if (shape == optional_rowwise && given[i].size == 0) continue;
    const int64_t size = shape == absent ? 0 : shape == elementwise ? tables.values : tables.rows;
    require(given[i].size == size, kNames[i], " has ", given[i].size,
            " elements, but this optimizer needs ", size);
    const bool may_be_narrow = rule == Rule::partial_rowwise_adam;
    require(size == 0 || given[i].type == FloatType::fp32 ||
                (may_be_narrow && given[i].type == FloatType::bf16),
            kNames[i], may_be_narrow ? " must be FP32 or BF16" : " must be FP32");
    if (size)
      states[i] = {static_cast<uint8_t*>(given[i].data), given[i].type, shape != elementwise};
  }
  if (rule == Rule::rowwise_adagrad && !decays_globally(optimizer)) states[kPrevIter] = {};
  if (states[kPrevIter].data) {
    kept_powers.emplace(kept_share(optimizer));
    if (optimizer.counter_halflife > 0)
      counter_powers.emplace(std::exp2(-1 / optimizer.counter_halflife));
  } else if (states[kRowCounter].data) {
    beta1_powers.emplace(optimizer.beta1);
    beta2_powers.emplace(optimizer.beta2);
  }
}

}  // namespace fbgemm_cpu

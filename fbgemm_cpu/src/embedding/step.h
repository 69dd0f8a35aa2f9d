// An optimizer's checked state and settings, in the form that its rule reads for each row.
#pragma once

#include <algorithm>
#include <optional>

#include "embedding/layout.h"
#include "embedding/powers.h"
#include "fbgemm_cpu/training.h"

namespace fbgemm_cpu {

enum StateName { kMomentum1, kMomentum2, kPrevIter, kRowCounter, kStates };

struct StateArray {
  uint8_t* data = nullptr;  // null if the rule keeps no such state
  FloatType type = FloatType::fp32;
  bool is_rowwise = true;
};

struct Settings {
  explicit Settings(const Optimizer& optimizer);

  float learning_rate, step, eps, weight_decay, max_norm, eta, momentum;
  float beta1, beta2, one_minus_beta1, one_minus_beta2, correction1, correction2;
  float counter_halflife, adjustment_iter, adjustment_ub, tail_id_threshold, max_counter;
  float weight_norm_coefficient, lower_bound;
  float initial_accumulator_value, ema_beta, one_minus_ema_beta, ar_alpha, min_shrinkage;
  float ftrl_learning_rate_power, ftrl_beta, ftrl_l1_reg, ftrl_l2_reg;
  float kept;  // the share of a row that one step of decoupled decay leaves
  bool nesterov;
  Decay decay;
  RateMode rate_mode;
};

// Global weight decay: what a row that was last updated at `previous` has yet to lose.
[[gnu::always_inline]] inline float pending_factor(const Settings& settings, const Powers& kept,
                                                   float previous) {
  const float factor = kept(std::max(settings.step - previous - 1, 0.0f));
  return previous == 0 ? 1 : std::max(settings.lower_bound, factor);
}

bool decays_globally(const Optimizer& optimizer);

struct Step {
  Step(uint8_t* weights, const StackedTables& tables, const Optimizer& optimizer,
       const OptimizerState& state);

  uint8_t* weights;
  Rule rule;
  Settings settings;
  StateArray states[kStates];
  bool stochastic_rounding, skips_overflow;
  bool only_sums = false;  // whether each FP32 row is to be overwritten with its gradient
  std::span<const bool> frozen;
  uint64_t noise_key;
  const int64_t* ids;  // of a pool's slots, or null
  int64_t id_stride;
  // Built only for the rules that read them.
  std::optional<Powers> beta1_powers, beta2_powers, kept_powers, counter_powers;
};

// The finalizer of SplitMix64.
[[gnu::always_inline]] inline uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

}  // namespace fbgemm_cpu

/// \file
/// The backward pass of embedding lookups, with the optimizer fused into it.
#pragma once

#include <functional>
#include <utility>

#include "fbgemm_cpu/embedding.h"

namespace fbgemm_cpu {

/// The rule that updates a row.
enum class Rule : int64_t {
  sgd,
  adagrad,
  rowwise_adagrad,  ///< With global weight decay if OptimizerState::prev_iter is given.
  counter,          ///< Rowwise Adagrad with counter-based regularization.
  cowclip,          ///< Rowwise Adagrad with CowClip.
  adam,             ///< Counts each row's own steps if OptimizerState::row_counter is given.
  partial_rowwise_adam,
  lamb,
  partial_rowwise_lamb,
  lars,
  sgd_momentum,
  rmsprop,
  ftrl,
  rowwise_rmsprop_ar,  ///< Shrinks a row by how long it went without an update.
};

/// How the rowwise Adagrad family applies weight decay. SGD, Adagrad and Adam know Decay::l2.
enum class Decay : int64_t { none, l2, decouple, adagradw };

/// How Rule::counter treats rows whose count is past the threshold.
enum class RateMode : int64_t { equal = -1, increase, decrease, counter_sgd };

/// An optimizer and its settings for one step. The manual has the formulas.
struct Optimizer {
  Rule rule = Rule::sgd;                 ///< Which optimizer.
  double learning_rate = 0.01;           ///< For all.
  int64_t step = 1;                      ///< The step's number, from 1.
  double eps = 1e-8;                     ///< Added to the square root of the second moment.
  double weight_decay = 0;               ///< For SGD and Adagrad, only with Decay::l2.
  Decay decay = Decay::none;             ///< How `weight_decay` is applied.
  double max_norm = 0;                   ///< For Rule::rowwise_adagrad, if positive.
  double beta1 = 0.9;                    ///< For Adam and LAMB.
  double beta2 = 0.999;                  ///< For Adam and LAMB.
  double eta = 0.001;                    ///< For LARS.
  double momentum = 0.9;                 ///< For LARS and Rule::sgd_momentum.
  double counter_halflife = -1;          ///< For Rule::counter and Rule::cowclip.
  double adjustment_iter = -1;           ///< For Rule::counter.
  double adjustment_ub = 1;              ///< For Rule::counter.
  RateMode rate_mode = RateMode::equal;  ///< For Rule::counter.
  double tail_id_threshold = 0;          ///< For Rule::counter.
  double max_counter = 1;                ///< For Rule::counter.
  double weight_norm_coefficient = 0;    ///< For Rule::cowclip.
  double lower_bound = 0;                ///< For Rule::cowclip and global weight decay.
  double start_iter = 0;                 ///< The first step of global weight decay.
  bool stochastic_rounding = false;      ///< For weights narrower than FP32.
  uint64_t seed = 0;                     ///< With `updates`, keys the rounding noise.
  uint64_t updates = 0;                  ///< How many updates came before this one.
  bool skips_overflow = true;            ///< Leaves a row whose gradient's squares are not finite.
  std::span<const bool> frozen = {};     ///< Empty, or for each table whether it is left alone.
  double initial_accumulator_value = 0;  ///< Where the sums of Adagrad and FTRL start.
  bool nesterov = false;                 ///< For Rule::sgd_momentum.
  double ema_beta = 0.99;                ///< For both kinds of RMSprop.
  double ar_alpha = 0;                   ///< For Rule::rowwise_rmsprop_ar.
  double min_shrinkage = 0.1;            ///< For Rule::rowwise_rmsprop_ar.
  double ftrl_learning_rate_power = -0.5;  ///< For FTRL.
  double ftrl_beta = 0;                    ///< For FTRL.
  double ftrl_l1_reg = 0;                  ///< For FTRL.
  double ftrl_l2_reg = 0;                  ///< For FTRL.
};

/// What an optimizer remembers: a number for each row, or for each value, of the stacked tables.
struct OptimizerState {
  FloatArray momentum1;    ///< Adagrad's sum, or the first moment.
  FloatArray momentum2;    ///< The second moment.
  FloatArray prev_iter;    ///< The step at which a row was last updated.
  FloatArray row_counter;  ///< How often a row was updated.

  /// If given, the tables are not stacked but share one pool of slots, and each slot's states have
  /// room for the widest. The rounding noise of slot s is keyed by `ids[s * id_stride]`.
  std::span<const int64_t> ids = {};
  int64_t id_stride = 1;  ///< See `ids`.
};

/// Counts that an update advances together with the rows. Any may be null.
struct Progress {
  int64_t* steps = nullptr;     ///< The steps so far. One more replaces Optimizer::step.
  uint64_t* updates = nullptr;  ///< Replaces Optimizer::updates.
  int64_t* skipped = nullptr;   ///< The rows left by Optimizer::skips_overflow.
};

/// Updates each row that `batch` looks up, once, from the sum of its gradients. Returns the number
/// of rows that it skipped.
///
/// `gradient` is laid out as the output of lookup(). The result is the same for any number of
/// threads, and nothing is written if an Error is thrown. Lookups, other updates and forks on
/// other threads see all of the update or none. A batch may have up to 2^32 - 1 indices and as many
/// bags.
int64_t update(std::span<uint8_t> weights, const Batch& batch, ConstFloatArray gradient,
               const Optimizer& optimizer, const OptimizerState& state, Progress progress = {});

/// Given a count of rows, returns room for as many row numbers and FP32 gradients.
using AllocateRows = std::function<std::pair<int64_t*, float*>(int64_t count)>;

/// Writes the rows of the stacked tables that `batch` looks up, ascending, and their gradients.
/// All tables must have the same `dim`.
void row_gradients(const Batch& batch, ConstFloatArray gradient, const AllocateRows& allocate);

/// Writes the gradient of each index's sample weight: its row's inner product with that of its bag.
void sample_weight_gradients(std::span<const uint8_t> weights, const Batch& batch,
                             ConstFloatArray gradient, float* output);

/// Writes, for each index, the factor that global weight decay still owes its row.
void pending_decay(const Batch& batch, const Optimizer& optimizer, ConstFloatArray prev_iter,
                   float* output);

}  // namespace fbgemm_cpu

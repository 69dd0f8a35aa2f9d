// The optimizers: each updates one row from its summed gradient. docs/training.md has the formulas.
#pragma once

#include <concepts>
#include <utility>

#include "embedding/row.h"

// A function of one vector of the row, `c`.
#define FBGEMM_COLUMNS [&](auto c) FBGEMM_INLINE_LAMBDA

namespace fbgemm_cpu::FBGEMM_ISA {

// An optimizer that moves all of a row's weights by one formula returns it, and writes none.
struct Descent {
  FBGEMM_INLINE Floats operator()(Floats weight, Floats gradient) const {
    return multiply_add(splat(-rate), gradient, kept * weight);
  }

  float kept, rate;
};

template <class Optimizer>
concept Descends = requires(Row row, Step step) {
  { Optimizer::apply(row, step.settings, step) } -> std::same_as<Descent>;
};

// Whether finding the Descent takes the row's weights.
inline bool descent_reads_weights(const Step& step) {
  return step.settings.decay == Decay::l2 || step.settings.max_norm > 0 ||
         step.rule == Rule::cowclip;
}

FBGEMM_INLINE float weight_norm(const Row& row) {
  return std::sqrt(row.squares(FBGEMM_COLUMNS { return c.weight(); }));
}

// The gradient, with the term that L2 decay adds to it.
FBGEMM_INLINE Floats with_l2(auto c, const Settings& o) {
  return o.decay == Decay::l2 ? c.gradient() + o.weight_decay * c.weight() : c.gradient();
}

// A sum only grows, so one below its initial value is that of a row that is new or reset.
FBGEMM_INLINE Floats sums_of(auto c, const float* sums, const Settings& o) {
  return max(splat(o.initial_accumulator_value), c.get(sums));
}

FBGEMM_INLINE float gradient_squares(const Row& row, const Settings& o) {
  if (o.decay != Decay::l2) return row.gradient_squares;
  return row.squares(FBGEMM_COLUMNS { return with_l2(c, o); });
}

// Adds to rowwise Adagrad's sum, and returns what the learning rate is divided by.
FBGEMM_INLINE float rowwise_divisor(const Row& row, const Settings& o, float squares) {
  float& sum = *row.state(kMomentum1);
  sum = std::max(sum, o.initial_accumulator_value) + squares * row.per_column;
  return std::sqrt(sum) + o.eps;
}

struct Sgd {
  FBGEMM_INLINE static Descent apply(const Row&, const Settings& o, const Step&) {
    return {o.decay == Decay::l2 ? o.kept : 1, o.learning_rate};
  }
};

struct Adagrad {
  FBGEMM_INLINE static void apply(const Row& row, const Settings& o, const Step&) {
    float* sums = row.state(kMomentum1);
    row.each(FBGEMM_COLUMNS {
      const Floats g = with_l2(c, o), sum = multiply_add(g, g, sums_of(c, sums, o));
      c.set(sums, sum);
      c.set_weight(c.weight() - o.learning_rate * g / (square_root(sum) + o.eps));
    });
  }
};

struct RowwiseAdagrad {
  FBGEMM_INLINE static Descent apply(const Row& row, const Settings& o, const Step& step) {
    float rate = o.learning_rate / rowwise_divisor(row, o, gradient_squares(row, o));
    float kept = o.decay == Decay::l2         ? 1 - rate * o.weight_decay
                 : o.decay == Decay::decouple ? o.kept
                                              : 1;
    if (row.has(kPrevIter)) {
      kept *= pending_factor(o, *step.kept_powers, std::exchange(*row.state(kPrevIter), o.step));
    }
    if (o.max_norm > 0) {
      const float norm = std::sqrt(
          row.squares(FBGEMM_COLUMNS { return kept * c.weight() - rate * c.gradient(); }));
      const float shrink = o.max_norm / std::max(norm, o.max_norm);
      kept *= shrink;
      rate *= shrink;
    }
    return {kept, rate};
  }
};

struct Visit {
  float gap;    // the steps since the row's last update
  float count;  // its updates, the older ones counting less
};

FBGEMM_INLINE float advance_prev_iter(const Row& row, const Settings& o) {
  const float previous = std::exchange(*row.state(kPrevIter), o.step);
  return previous == 0 ? 1 : o.step - previous;
}

FBGEMM_INLINE Visit count_visit(const Row& row, const Settings& o, const Step& step) {
  const float gap = advance_prev_iter(row, o);
  const float carried = step.counter_powers ? (*step.counter_powers)(gap) : o.counter_halflife < 0;
  float& count = *row.state(kRowCounter);
  count = 1 + carried * count;
  return {gap, count};
}

struct Counter {
  FBGEMM_INLINE static float adjusted(float rate, float count, const Settings& o) {
    if (o.rate_mode == RateMode::equal || count <= o.tail_id_threshold) return rate;
    if (o.rate_mode == RateMode::counter_sgd) {
      return o.learning_rate / (std::sqrt(o.adjustment_ub * count) + o.eps);
    }
    const bool rises = o.rate_mode == RateMode::increase;
    const float ratio = rises ? o.max_counter / (count + 1) : (count + 1) / o.max_counter;
    const float factor = o.adjustment_ub == 1 ? ratio : std::pow(ratio, o.adjustment_ub);
    return rate * (rises ? std::clamp(factor, 1.0f, 10.0f) : std::clamp(factor, 0.1f, 1.0f));
  }

  FBGEMM_INLINE static Descent apply(const Row& row, const Settings& o, const Step& step) {
    const auto [gap, count] = count_visit(row, o, step);
    const float divisor = rowwise_divisor(row, o, gradient_squares(row, o));
    const float plain_rate = o.learning_rate / divisor;
    float rate = plain_rate, kept = 1;
    if (o.adjustment_iter <= 0 || o.step > o.adjustment_iter) {
      rate = adjusted(plain_rate, count, o);
      if (o.decay == Decay::adagradw) {
        if (o.counter_halflife == -1) rate = plain_rate * std::sqrt(count);
        if (o.counter_halflife == -2) {
          rate = std::min(o.learning_rate * count, o.adjustment_ub) / divisor;
        }
        const float missed = (*step.kept_powers)(std::min(gap, o.step - o.adjustment_iter) - 1);
        rate *= missed;
        kept = o.kept * missed;
      } else if (o.decay != Decay::none) {
        const float decay_rate = o.decay == Decay::l2 ? plain_rate : o.learning_rate;
        kept = 1 - o.counter_halflife / count * o.weight_decay * decay_rate;
      }
    }
    return {kept, rate};
  }
};

struct CowClip {
  FBGEMM_INLINE static Descent apply(const Row& row, const Settings& o, const Step& step) {
    const float count = count_visit(row, o, step).count, squares = gradient_squares(row, o);
    const float limit =
        count * std::max(o.weight_norm_coefficient * weight_norm(row), o.lower_bound);
    const float norm = std::sqrt(squares), clip = norm > limit ? limit / norm : 1;
    const float rate = clip * o.learning_rate / rowwise_divisor(row, o, squares);
    const float kept = o.decay == Decay::l2         ? 1 - rate * o.weight_decay
                       : o.decay == Decay::decouple ? o.kept
                                                    : 1;
    return {kept, rate};
  }
};

// Adam and LAMB, with a second moment for each value or each row. `Moment` stores the first.
template <bool IsLamb, bool IsRowwise, class Moment = float>
struct Adam {
  // Advances the row's second moment, and returns it as it was before rounding.
  FBGEMM_INLINE static float rowwise_moment(const Row& row, const Settings& o, FloatType type) {
    const float mean = gradient_squares(row, o) * row.per_column;
    float moment = 0;
    const auto advance = [&](auto* stored) FBGEMM_INLINE_LAMBDA {
      store_scalar(stored, moment = o.beta2 * load_scalar(stored) + o.one_minus_beta2 * mean);
    };
    type == FloatType::fp32 ? advance(row.state(kMomentum2))
                            : advance(row.state<BFloat16>(kMomentum2));
    return moment;
  }

  FBGEMM_INLINE static void apply(const Row& row, const Settings& o, const Step& step) {
    float correction1 = o.correction1, correction2 = o.correction2;
    if (row.has(kRowCounter)) {
      const float count = ++*row.state(kRowCounter);
      correction1 = 1 / float(1 - (*step.beta1_powers)(count));
      correction2 = 1 / float(1 - (*step.beta2_powers)(count));
    }
    if constexpr (IsRowwise) {
      const float second = rowwise_moment(row, o, step.states[kMomentum2].type);
      correction1 /= std::sqrt(second * correction2) + o.eps;
    }
    Moment* firsts = row.state<Moment>(kMomentum1);
    float* seconds = row.state(kMomentum2);
    const float decoupled = o.decay == Decay::l2 ? 0 : o.weight_decay;
    const auto direction = FBGEMM_COLUMNS {
      const Floats g = with_l2(c, o);
      const Floats first = multiply_add(splat(o.beta1), c.get(firsts), o.one_minus_beta1 * g);
      c.set(firsts, first);
      Floats change = first * correction1;
      if constexpr (!IsRowwise) {
        const Floats second = multiply_add(o.one_minus_beta2 * g, g, o.beta2 * c.get(seconds));
        c.set(seconds, second);
        change /= square_root(second * correction2) + o.eps;
      }
      return multiply_add(splat(decoupled), c.weight(), change);
    };
    if constexpr (IsLamb) {
      const float norm = std::sqrt(row.squares(FBGEMM_COLUMNS {
        const Floats change = direction(c);
        store(row.workspace + c.column, change);
        return change;
      }));
      const float size = weight_norm(row);
      const float rate = o.learning_rate * (size > 0 && norm > 0 ? size / norm : 1);
      row.each(FBGEMM_COLUMNS { c.set_weight(c.weight() - rate * c.get(row.workspace)); });
    } else {
      row.each(FBGEMM_COLUMNS { c.set_weight(c.weight() - o.learning_rate * direction(c)); });
    }
  }
};

struct Lars {
  FBGEMM_INLINE static void apply(const Row& row, const Settings& o, const Step&) {
    const float size = weight_norm(row), norm = std::sqrt(row.gradient_squares);
    const float trust = size > 0 && norm > 0 ? o.eta * size / (norm + o.weight_decay * size) : 1;
    const float rate = o.learning_rate * trust;
    float* velocities = row.state(kMomentum1);
    row.each(FBGEMM_COLUMNS {
      const Floats w = c.weight();
      const Floats velocity =
          o.momentum * c.get(velocities) + rate * (c.gradient() + o.weight_decay * w);
      c.set(velocities, velocity);
      c.set_weight(w - velocity);
    });
  }
};

struct SgdMomentum {
  FBGEMM_INLINE static void apply(const Row& row, const Settings& o, const Step&) {
    float* velocities = row.state(kMomentum1);
    row.each(FBGEMM_COLUMNS {
      const Floats w = c.weight(), g = c.gradient() + o.weight_decay * w;
      const Floats velocity = o.momentum * c.get(velocities) + g;
      c.set(velocities, velocity);
      c.set_weight(w - o.learning_rate * (o.nesterov ? g + o.momentum * velocity : velocity));
    });
  }
};

struct Rmsprop {
  FBGEMM_INLINE static void apply(const Row& row, const Settings& o, const Step&) {
    float* means = row.state(kMomentum1);
    row.each(FBGEMM_COLUMNS {
      const Floats w = c.weight(), g = c.gradient() + o.weight_decay * w;
      const Floats mean = multiply_add(o.one_minus_ema_beta * g, g, o.ema_beta * c.get(means));
      c.set(means, mean);
      c.set_weight(w - o.learning_rate * g / (square_root(mean) + o.eps));
    });
  }
};

struct Ftrl {
  FBGEMM_INLINE static Floats powered(Floats x, const Settings& o) {
    if (o.ftrl_learning_rate_power == -0.5f) return square_root(x);
    for (int lane = 0; lane < kLanes; ++lane)
      x[lane] = std::pow(x[lane], -o.ftrl_learning_rate_power);
    return x;
  }

  FBGEMM_INLINE static void apply(const Row& row, const Settings& o, const Step&) {
    if (o.learning_rate == 0) return;  // as a warm-up may start
    float *sums = row.state(kMomentum1), *linears = row.state(kMomentum2);
    const float per_rate = 1 / o.learning_rate;
    row.each(FBGEMM_COLUMNS {
      const Floats w = c.weight(), g = c.gradient();
      const Floats old_sum = sums_of(c, sums, o), sum = multiply_add(g, g, old_sum);
      const Floats before = powered(old_sum, o), after = powered(sum, o);
      const Floats linear = c.get(linears) + (g - (after - before) * per_rate * w);
      c.set(sums, sum);
      c.set(linears, linear);
      const Floats excess = min(max(linear, splat(-o.ftrl_l1_reg)), splat(o.ftrl_l1_reg)) - linear;
      const Floats divisor = (o.ftrl_beta + after) * per_rate + o.ftrl_l2_reg;
      c.set_weight(divisor > 0 ? excess / divisor : w);
    });
  }
};

struct RowwiseRmspropAr {
  FBGEMM_INLINE static Descent apply(const Row& row, const Settings& o, const Step&) {
    float& mean = *row.state(kMomentum1);
    mean = o.ema_beta * mean + o.one_minus_ema_beta * row.gradient_squares * row.per_column;
    const float lost = o.learning_rate * o.ar_alpha * advance_prev_iter(row, o);
    return {std::max({1 - lost, o.min_shrinkage, 0.0f}),
            o.learning_rate / (std::sqrt(mean) + o.eps)};
  }
};

// Calls body<Optimizer>() for the step's rule.
template <class Body>
void with_optimizer(const Step& step, Body&& body) {
  const auto run = [&]<class Optimizer>(Optimizer) { body.template operator()<Optimizer>(); };
  switch (step.rule) {
    case Rule::sgd:
      return run(Sgd{});
    case Rule::adagrad:
      return run(Adagrad{});
    case Rule::rowwise_adagrad:
      return run(RowwiseAdagrad{});
    case Rule::counter:
      return run(Counter{});
    case Rule::cowclip:
      return run(CowClip{});
    case Rule::adam:
      return run(Adam<false, false>{});
    case Rule::partial_rowwise_adam:
      return step.states[kMomentum1].type == FloatType::fp32 ? run(Adam<false, true>{})
                                                             : run(Adam<false, true, BFloat16>{});
    case Rule::lamb:
      return run(Adam<true, false>{});
    case Rule::partial_rowwise_lamb:
      return run(Adam<true, true>{});
    case Rule::lars:
      return run(Lars{});
    case Rule::sgd_momentum:
      return run(SgdMomentum{});
    case Rule::rmsprop:
      return run(Rmsprop{});
    case Rule::ftrl:
      return run(Ftrl{});
    case Rule::rowwise_rmsprop_ar:
      return run(RowwiseRmspropAr{});
  }
}

}  // namespace fbgemm_cpu::FBGEMM_ISA

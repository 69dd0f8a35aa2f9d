"""The optimizers in float64, one row at a time, written from the formulas of the manual.

It shares no code with the library, and finds gradients by autograd.
"""

import math
from collections import defaultdict
from types import SimpleNamespace

import torch

from tests.tbe.support import SUM, pooled

DEFAULTS = {
    "learning_rate": 0.01,
    "eps": 1e-8,
    "weight_decay": 0,
    "weight_decay_mode": None,
    "max_norm": 0,
    "beta1": 0.9,
    "beta2": 0.999,
    "eta": 0.001,
    "momentum": 0.9,
    "nesterov": False,
    "initial_accumulator_value": 0,
    "ftrl_learning_rate_power": -0.5,
    "ftrl_beta": 0,
    "ftrl_l1_reg": 0,
    "ftrl_l2_reg": 0,
    "gradient_clipping": False,
    "max_gradient": 1,
    "pooling_mode": SUM,
    "counter_based_regularization": None,
    "cowclip_regularization": None,
    "global_weight_decay": None,
    "extra_optimizer_config": None,
    "ensemble_mode": None,
    "emainplace_mode": None,
}


def clamp(x, low, high):
    return min(max(x, low), high)


class Reference:
    def __init__(self, module, options):
        self.o = SimpleNamespace(**DEFAULTS | options)
        self.name = module.optimizer.name
        self.mode = self.o.weight_decay_mode.name if self.o.weight_decay_mode else "NONE"
        self.table_of = module.feature_table_map
        self.tables = [table.double() for table in module.split_embedding_weights()]
        self.averages = [torch.zeros_like(table) for table in self.tables]
        start = dict.fromkeys(("sum", "accum"), self.o.initial_accumulator_value)
        self.states = defaultdict(lambda: defaultdict(float, start))
        self.t, self.max_counter = 0, 1

    def step(self, batch, output_gradient):
        """Returns the output. Sample weights that take a gradient get theirs."""
        self.t += 1
        self.before_lookup()
        tables = [table.clone().requires_grad_() for table in self.tables]
        scales = [
            torch.tensor([self.owed(self.states[t, row]) for row in range(len(table))]).double()
            for t, table in enumerate(tables)
        ]
        output = pooled(tables, self.table_of, batch, self.o.pooling_mode, scales)
        gradient = output_gradient.double()
        if self.o.gradient_clipping:
            gradient = gradient.clamp(-self.o.max_gradient, self.o.max_gradient)
        output.backward(gradient)
        for t, row in self.rows_in(batch):
            g = tables[t].grad[row] / scales[t][row]
            self.tables[t][row] = self.updated(self.tables[t][row], g, self.states[t, row])
        return output.detach()

    def rows_in(self, batch):
        rows, bag = set(), 0
        for table, own in zip(self.table_of, batch.sizes, strict=True):
            begin, end = batch.offsets[bag], batch.offsets[bag := bag + sum(own)]
            rows |= {(table, row) for row in batch.indices[begin:end].tolist()}
        return rows

    def before_lookup(self):
        o, t = self.o, self.t
        if (counter := o.counter_based_regularization) and t % counter.max_counter_update_freq == 0:
            self.max_counter = 1 + max([0, *(s["row_counter"] for s in self.states.values())])
        if (mode := o.emainplace_mode) and t % mode.step_ema == 0 and t >= mode.step_start:
            for table in self.tables:
                x, y = table.chunk(2, 1)
                y += mode.step_ema_coef * (x - y)
        if mode := o.ensemble_mode:
            k = 0 if t <= mode.step_start else mode.step_ema_coef
            for w, e in zip(self.tables, self.averages, strict=True):
                if t % mode.step_ema == 0:
                    e.copy_(k * e + (1 - k) * w)
                if t % mode.step_swap == 0:
                    w.copy_(e)
                if t % mode.step_ema == 0 and mode.step_mode.name == "NONE":
                    e.zero_()

    @property
    def decays_globally(self):
        return self.mode == "DECOUPLE_GLOBAL" and self.t >= self.o.global_weight_decay.start_iter

    def owed(self, s):
        if not self.decays_globally or s["prev_iter"] == 0:
            return 1.0
        kept = 1 - self.o.learning_rate * self.o.weight_decay
        return max(
            self.o.global_weight_decay.lower_bound, kept ** max(self.t - s["prev_iter"] - 1, 0)
        )

    def updated(self, w, g, s):
        o, lr = self.o, self.o.learning_rate
        if self.name == "EXACT_SGD":
            return w - lr * g
        if self.name == "EXACT_ADAGRAD":
            s["sum"] = s["sum"] + g * g
            return w - lr * g / (s["sum"].sqrt() + o.eps)
        if self.name == "LARS_SGD":
            trust = o.eta * w.norm() / (g.norm() + o.weight_decay * w.norm())
            rho = lr * (trust if w.norm() and g.norm() else 1)
            s["momentum"] = o.momentum * s["momentum"] + rho * (g + o.weight_decay * w)
            return w - s["momentum"]
        if self.name == "SGD_MOMENTUM":
            g = g + o.weight_decay * w
            v = s["momentum_buffer"] = o.momentum * s["momentum_buffer"] + g
            return w - lr * (g + o.momentum * v if o.nesterov else v)
        if self.name == "RMSPROP":
            g = g + o.weight_decay * w
            v = s["square_avg"] = o.ema_beta * s["square_avg"] + (1 - o.ema_beta) * g * g
            return w - lr * g / (v.sqrt() + o.eps)
        if self.name == "ROWWISE_RMSPROP_AR":
            v = s["sum"] = o.ema_beta * s["sum"] + (1 - o.ema_beta) * float((g * g).mean())
            gap, s["prev_iter"] = 1 if s["prev_iter"] == 0 else self.t - s["prev_iter"], self.t
            return max(o.min_shrinkage, 1 - lr * o.ar_alpha * gap) * w - lr * g / (v**0.5 + o.eps)
        if self.name == "FTRL":
            return self.ftrl(w, g, s)
        return self.rowwise(w, g, s) if "ADAGRAD" in self.name else self.adam(w, g, s)

    def ftrl(self, w, g, s):
        o, lr, p = self.o, self.o.learning_rate, -self.o.ftrl_learning_rate_power
        old, s["accum"] = s["accum"], s["accum"] + g * g
        z = s["linear"] = s["linear"] + g - (s["accum"] ** p - old**p) / lr * w
        divisor = (o.ftrl_beta + s["accum"] ** p) / lr + o.ftrl_l2_reg
        return torch.where(z.abs() > o.ftrl_l1_reg, (z.sign() * o.ftrl_l1_reg - z) / divisor, 0)

    def adam(self, w, g, s):
        o, t = self.o, self.t
        if o.extra_optimizer_config:
            t = s["row_counter"] = s["row_counter"] + 1
        square = (g * g).mean() if "ROWWISE" in self.name else g * g
        m = s["exp_avg"] = o.beta1 * s["exp_avg"] + (1 - o.beta1) * g
        v = s["exp_avg_sq"] = o.beta2 * s["exp_avg_sq"] + (1 - o.beta2) * square
        u = m / (1 - o.beta1**t) / ((v / (1 - o.beta2**t)).sqrt() + o.eps) + o.weight_decay * w
        is_trusted = "LAMB" in self.name and w.norm() and u.norm()
        return w - o.learning_rate * (w.norm() / u.norm() if is_trusted else 1) * u

    def rowwise(self, w, g, s):
        o, lr, decay = self.o, self.o.learning_rate, self.o.weight_decay
        counted = o.counter_based_regularization or o.cowclip_regularization
        mode = counted.counter_weight_decay_mode.name if counted else self.mode
        full = g + decay * w if mode == "L2" else g
        s["sum"] += float((full * full).mean())
        mu = lr / (math.sqrt(s["sum"]) + o.eps)
        if counted:
            gap, h = 1 if s["prev_iter"] == 0 else self.t - s["prev_iter"], counted.counter_halflife
            c = s["row_counter"]
            c = s["row_counter"] = 1 + 2 ** (-gap / h) * c if h > 0 else 1 if h == 0 else c + 1
            s["prev_iter"] = self.t
        if o.counter_based_regularization:
            kappa, a = self.counter_factors(mode, mu, c, gap, math.sqrt(s["sum"]) + o.eps)
            return kappa * w - a * g
        if o.cowclip_regularization:
            limit = c * max(counted.weight_norm_coefficient * w.norm(), counted.lower_bound)
            mu *= min(1, limit / full.norm())
        kappa = {"L2": 1 - mu * decay, "NONE": 1}.get(mode, 1 - lr * decay) * self.owed(s)
        if self.decays_globally:
            s["prev_iter"] = self.t
        w = kappa * w - mu * g
        return w * o.max_norm / w.norm() if 0 < o.max_norm < w.norm() else w

    def counter_factors(self, mode, mu, c, gap, divisor):
        d, lr, decay = (
            self.o.counter_based_regularization,
            self.o.learning_rate,
            self.o.weight_decay,
        )
        h, u, m, a = d.counter_halflife, d.adjustment_ub, self.max_counter, mu
        if 0 < d.adjustment_iter >= self.t:
            return 1, mu
        tail = d.tail_id_threshold
        if c > (math.floor(tail.val * m) if tail.is_ratio else tail.val):
            a = {
                "EQUAL": mu,
                "TAIL_ID_LR_INCREASE": mu * clamp((m / (c + 1)) ** u, 1, 10),
                "TAIL_ID_LR_DECREASE": mu * clamp(((c + 1) / m) ** u, 0.1, 1),
                "COUNTER_SGD": lr / (math.sqrt(u * c) + self.o.eps),
            }[d.learning_rate_mode.name]
        if mode != "ADAGRADW":
            return 1 - h / c * decay * {"L2": mu, "DECOUPLE": lr, "NONE": 0}[mode], a
        a = {-1: mu * math.sqrt(c), -2: min(lr * c, u) / divisor}.get(h, a)
        z = (1 - lr * decay) ** (min(gap, self.t - d.adjustment_iter) - 1)
        return (1 - lr * decay) * z, a * z

"""The fused module's forward pass as exported, scripted and traced programs have it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat.cache_views import derived
from fbgemm_gpu._compat.lookups import TrainableTables
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType
from fbgemm_gpu.ops.tbe.blocks import flat_sizes

torch.fx.wrap("flat_sizes")
torch.fx.wrap("_refuse_output")


def _refuse_output(output: Tensor | None, starts: Tensor | None) -> None:
    if output is not None or starts is not None:
        raise NotImplementedError("a saved program takes no vbe_output: use torch.compile")


class SavedPrograms(TrainableTables):
    """One operator takes all of the module's tensors, since no Python is saved."""

    _extra: Any
    _flat_names: dict[str, str]
    _flat: Callable[[str], Tensor]

    # TorchScript reads these as constants.
    _is_cached = derived(lambda m: m._cache_options is not None)
    _is_fused = derived(lambda m: m._optimizer.rule is not None)
    _counts_steps = derived(lambda m: m._optimizer.counts_steps)
    _has_ensemble = derived(lambda m: m.optimizer == EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD)
    _max_gradient = derived(lambda m: m._optimizer_args.gradient_limit)
    _refusal = derived(lambda m: m._why_programs_cannot_train())
    __constants__ = (
        "_is_cached",
        "_is_fused",
        "_counts_steps",
        "_has_ensemble",
        "_max_gradient",
        "_refusal",
    )

    def _why_programs_cannot_train(self) -> str:
        if self.gradient_accumulation_steps != 1:
            return "gradient_accumulation_steps"
        if self._extra.use_writeback_bwd_prehook:
            return "use_writeback_bwd_prehook"
        return "a weights_precision of INT8" * (self.weights_precision == SparseType.INT8)

    def _state(self, name: str) -> Tensor | None:
        if name not in self._flat_names:
            return None
        if torch.jit.is_scripting():  # which cannot read an attribute by a computed name
            flat = {
                "weights": [self.weights_dev, self.weights_host, self.weights_uvm],
                "momentum1": [self.momentum1_dev, self.momentum1_host, self.momentum1_uvm],
                "momentum2": [self.momentum2_dev, self.momentum2_host, self.momentum2_uvm],
                "prev_iter": [self.prev_iter_dev, self.prev_iter_host, self.prev_iter_uvm],
                "row_counter": [self.row_counter_dev, self.row_counter_host, self.row_counter_uvm],
            }
            place = ["dev", "host", "uvm"].index(self._flat_names[name].split("_")[-1])
            return flat[name][place]  # type: ignore[return-value]
        else:
            return self._flat(name)

    def _saved_forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        wanted: Tensor | None,
        sizes: list[list[int]] | None,
        output: Tensor | None,
        starts: Tensor | None,
    ) -> Tensor:
        if self._is_cached:
            raise NotImplementedError(
                "a saved program cannot hold the cache of MANAGED_CACHING tables: load their "
                "state_dict into a module without one, or use fbgemm_gpu.deploy"
            )
        _refuse_output(output, starts)
        weights, dims = self._state("weights"), self._feature_dims
        assert weights is not None
        if not self._is_fused:
            return torch.ops.fbgemm._tbe_differentiable_lookup(
                weights,
                self._layout,
                dims,
                int(self.pooling_mode),
                self.bounds_check_mode_int,
                self.bounds_check_warning,
                self.output_dtype,
                indices,
                offsets,
                per_sample_weights,
                wanted,
                flat_sizes(sizes, len(dims)),
                None,
            )
        return torch.ops.fbgemm._tbe_fused_lookup(
            weights,
            self._layout,
            dims,
            int(self.pooling_mode),
            self.bounds_check_mode_int,
            self.bounds_check_warning,
            self.output_dtype,
            indices,
            offsets,
            per_sample_weights,
            wanted,
            flat_sizes(sizes, len(dims)),
            self.placeholder_autograd_tensor,
            self._settings,
            self.learning_rate_tensor,
            self.rounding,
            self.iter if self._counts_steps else None,
            self.max_counter,
            self._state("momentum1"),
            None if self._has_ensemble else self._state("momentum2"),
            self._state("prev_iter") if self.training or not self._decays_globally else None,
            self._state("row_counter"),
            self._state("momentum2") if self._has_ensemble else None,
            self._schedule if self.training else None,
            self._max_counter_period,
            self._max_gradient,
            self._decays_globally and self.training,
            self._refusal,
            self.skipped_rows,
            self._frozen,
        )

"""One training step of the fused module: the lookup, and the update in its backward pass."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._compat import observers as _observers
from fbgemm_gpu._compat import options as c
from fbgemm_gpu._compat.monitors import TBEStatsReporter
from fbgemm_gpu._compat.multiplexers import TBEInputInfo, TBEInputMultiplexer
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType
from fbgemm_gpu._compat.trainable import Batch, Lookup, is_being_saved, ops, widened
from fbgemm_gpu._compat.training.saved_step import SavedStep
from fbgemm_gpu._compat.variable_batch import BatchSizes, VBEMetadata, generate_vbe_metadata
from fbgemm_gpu._compat.writeback import only_first_gradients
from fbgemm_gpu._core import accumulation as _accumulation
from fbgemm_gpu._core.errors import ensure, finite_number
from fbgemm_gpu._core.module import check_pickle
from fbgemm_gpu.ops.tbe._layout import of_fixed_shape
from fbgemm_gpu.ops.tbe._optimizers import STATE_NAMES, Rule
from fbgemm_gpu.ops.tbe.averaging import Schedule
from fbgemm_gpu.ops.tbe.opaque_steps import opaque_step, tokens_for
from fbgemm_gpu.ops.tbe.step_count import count_step

_update = ops._tbe_update.default
_ENSEMBLE = EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD


def schedule_of(definition: Any, name: str) -> Tensor:
    """The `schedule` tensor for a definition of an average, or for a dict of its fields."""
    given = definition if isinstance(definition, dict) else asdict(definition)
    fields = {
        key: finite_number(value, f"{name}.{key}", 1 if key in ("step_ema", "step_swap") else 0)
        for key, value in given.items()
    }
    schedule = Schedule(**{"step_swap": fields["step_ema"], **fields})
    return of_fixed_shape(torch.tensor(schedule, dtype=torch.float64, device="cpu"))


class FusedStep(SavedStep):
    """The behaviour of `SplitTableBatchedEmbeddingBagsCodegen`, whose constructor sets these."""

    uuid: str
    step: int
    table_names: list[str] | None
    rows_per_table: Tensor
    stats_reporter: TBEStatsReporter | None
    tbe_input_multiplexer: TBEInputMultiplexer | None
    _reads_step: bool
    _passes: list[tuple[Batch, Tensor]]
    _is_accumulating: bool

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Looks up B bags for each of F features. The backward pass updates the tables.

        Args:
            indices: [N] rows, ordered by feature and then by bag.
            offsets: [F·B + 1], where each bag starts.
            per_sample_weights: [N], a factor for each index.
            feature_requires_grad: [F]; a zero keeps a feature's sample weights from a gradient.
            batch_size_per_feature_per_rank: makes batch sizes vary. Bags are then ordered by
                feature, rank and sample, and the flat output by rank, feature and sample.
            vbe_output: a flat buffer for that output, which is returned whole.
            vbe_output_offsets: [ranks, F], where each block goes in `vbe_output`.

        Returns:
            [B, sum of the features' dimensions], or [N, dimension] without pooling.
        """
        factors, wanted = per_sample_weights, feature_requires_grad
        sizes, starts = batch_size_per_feature_per_rank, vbe_output_offsets
        if torch.jit.is_scripting():
            return self._saved_forward(indices, offsets, factors, wanted, sizes, vbe_output, starts)
        else:
            call = indices, offsets, factors, wanted, sizes, vbe_output, starts
            if is_being_saved(indices):
                return self._saved_forward(*call)
            if torch.compiler.is_compiling():
                return opaque_step(self, *call) if self._needs_python() else self._step(*call)
            if total_unique_indices is not None and total_unique_indices > indices.numel():
                ensure(
                    False,
                    f"total_unique_indices is {total_unique_indices}, but there are "
                    f"{indices.numel()} indices",
                )
            return self._step(*call)

    def _needs_python(self) -> bool:
        """Whether a step has more to do than a compiler can trace."""
        return (
            self._cache_options is not None
            or self._optimizer.rule is None
            or self._has_schedule
            or self.gradient_accumulation_steps != 1
            or self._extra.use_writeback_bwd_prehook
            or self._weights_type == torch.uint8
            or self.stats_reporter is not None
            or self.tbe_input_multiplexer is not None
        )

    def _take_tokens(self) -> None:
        self._tokens = tokens_for(self, FusedStep._step)

    def _step(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        batch_size_per_feature_per_rank: BatchSizes | None,
        vbe_output: Tensor | None,
        vbe_output_offsets: Tensor | None,
    ) -> Tensor:
        indices, offsets = widened(indices), widened(offsets)
        sizes = batch_size_per_feature_per_rank
        blocks, size = self._blocks(sizes, offsets, vbe_output, vbe_output_offsets)
        if feature_requires_grad is not None:
            self._check_feature_flags(feature_requires_grad)

        optimizer, step, decay = self._optimizer, None, None
        starts_step = optimizer.counts_steps and not self._is_accumulating
        is_compiling = torch.compiler.is_compiling()
        if self._reads_step and is_compiling:  # which never accumulates
            step = ops._tbe_next_step(self.iter)
        elif self._reads_step:
            step = self.iter + 1 if starts_step else self.iter.clone()
        if self._decays_globally and self.training:
            decay = ops._tbe_pending_decay(
                *(self._layout, indices, offsets, self.bounds_check_mode_int, blocks),
                *(self._settings, self.learning_rate_tensor, step, self._flat("prev_iter")),
            )
        if starts_step and self._has_schedule and not indices.is_meta:
            self._run_schedule(Batch(indices, offsets, per_sample_weights, blocks), size)
        trigger = (
            self._own_weights() if optimizer.rule is None else self.placeholder_autograd_tensor
        )
        output = Lookup.apply(
            trigger,
            per_sample_weights,
            vbe_output,
            self if self._cache is None else self._cache.step(self, indices, offsets, blocks),
            indices,
            offsets,
            blocks,
            size,
            feature_requires_grad,
            decay,
            step,
        )
        # Counted last, so that a refused batch is no step.
        if starts_step and is_compiling:
            count_step(self.iter, step, self.bounds_check_warning)
        elif starts_step:
            self.iter.add_(1)
            if self.gradient_accumulation_steps > 1:
                self._is_accumulating = True
        if not is_compiling:
            # Setting a module's attribute in the usual way costs a microsecond.
            self.__dict__["step"] += 1
            if self.stats_reporter or self.tbe_input_multiplexer:
                self._tell_observers(TBEInputInfo(indices, offsets, sizes), output)
        return output

    def _tell_observers(self, inputs: TBEInputInfo, output: Tensor) -> None:
        if self.tbe_input_multiplexer and self.tbe_input_multiplexer.should_run(self.step):
            self.tbe_input_multiplexer.run(inputs)
        if self.stats_reporter and self.stats_reporter.should_report(self.step):
            report = _observers.Report(self.stats_reporter, self.step, self.table_names, self.uuid)
            report.tensor("fwd_input", inputs.indices)
            report.memory(
                self._own_weights(), [self._flat(name) for name in self._optimizer.states]
            )
            report.tensor("fwd_output", output)

    def _run_schedule(self, batch: Batch, size: int) -> None:
        """The whole-table work that is due at the start of the next step."""
        step = self.iter + 1
        if self._max_counter_period > 0:
            counts = self._flat("row_counter")
            ops._tbe_refresh_max_counter(self.max_counter, counts, step, self._max_counter_period)
        elif self.training:
            if not Schedule(*self._schedule.tolist()).is_due(int(step)):
                return
            # A batch that is refused must leave the tables as they are, so it is tried first.
            self._look_up(batch, None, None, size)
            self._average(step, self._schedule, self.optimizer == _ENSEMBLE)

    def _average(self, step: Tensor, schedule: Tensor, has_ensemble: bool) -> None:
        averages = self._flat("momentum2") if has_ensemble else None
        ops._tbe_average(self._own_weights(), averages, self._layout, step, schedule)

    def ema_inplace(self, emainplace_mode: dict[str, float] | c.EmainplaceModeDefinition) -> None:
        """Moves each row's second half toward its first, if the schedule says so of this step."""
        self._average(self.iter, schedule_of(emainplace_mode, "emainplace_mode"), False)

    def ensemble_and_swap(self, ensemble_mode: dict[str, float] | c.EnsembleModeDefinition) -> None:
        """Updates the ensemble and swaps it in, as far as the schedule says so of this step."""
        kind = self.optimizer
        ensure(kind == _ENSEMBLE, f"an ensemble needs {_ENSEMBLE.name}, not {kind.name}")
        self._average(self.iter, schedule_of(ensemble_mode, "ensemble_mode"), True)

    def _prepare_gradient(self, gradient: Tensor) -> Tensor:
        if self._weights_type == torch.uint8:
            raise NotImplementedError("a weights_precision of INT8 has no backward pass")
        args = self._optimizer_args
        if args.gradient_clipping and self._optimizer.rule is not None:
            return gradient.float().clamp(-args.max_gradient, args.max_gradient)
        return gradient

    def _take_gradient(self, batch: Batch, gradient: Tensor, step: Tensor | None) -> Tensor | None:
        if self._optimizer.rule is None:
            return self._sparse_gradient(batch, gradient)
        is_pooled, bounds = self.pooling_mode != c.PoolingMode.NONE, self.bounds_check_mode_int
        if self._extra.use_writeback_bwd_prehook:
            heights, first_only = (
                self._tables.by_feature(self._tables.rows),
                self._extra.writeback_first_feature_only,
            )
            batch, gradient = only_first_gradients(
                batch, gradient, heights, is_pooled, first_only, bounds
            )
        if self.gradient_accumulation_steps == 1 and not self._passes:
            self._update(batch, gradient, step)
            return None
        columns = self._tables.column_offsets
        self._passes.append(_accumulation.kept_pass(batch, gradient, columns, is_pooled, bounds))
        if len(self._passes) >= self.gradient_accumulation_steps:
            self.apply_accumulated_gradients()
        return None

    def _update(self, batch: Batch, gradient: Tensor, step: Tensor | None) -> None:
        names = self._flat_names
        states = [getattr(self, names[name]) if name in names else None for name in STATE_NAMES]
        if self.optimizer == _ENSEMBLE:
            states[STATE_NAMES.index("momentum2")] = None
        elif self._decays_globally and not self.training:
            states[STATE_NAMES.index("prev_iter")] = None
        max_counter = self.max_counter if self._optimizer.rule == Rule.COUNTER else None
        scalars = self._settings, self.learning_rate_tensor, self._rounding, step, max_counter
        if self._cache is not None:
            return self._cache.update(self, batch, gradient, scalars, states)
        weights = self._own_weights()
        _update(weights, self._layout, *self._arguments(batch), gradient, *scalars, *states)

    def apply_accumulated_gradients(self) -> None:
        """Makes the update now, from the backward passes since the last one, if there are any."""
        if self._passes:
            self._update(*_accumulation.joined(self._passes), self.iter)
            self._passes.clear()
            self._is_accumulating = False

    def prepare_inputs(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
        force_cast_input_types: bool = True,
        prefetch_pipeline: bool = False,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None, VBEMetadata]:
        """Checked and repaired copies of the inputs, and their layout. `forward` needs neither."""
        sizes, dims = batch_size_per_feature_per_rank, torch.tensor(self._feature_dims)
        metadata = generate_vbe_metadata(
            offsets,
            sizes,
            self.pooling_mode,
            dims,
            self.current_device,
            vbe_output,
            vbe_output_offsets,
        )
        indices, offsets = widened(indices).clone(), widened(offsets).clone()
        if force_cast_input_types and per_sample_weights is not None:
            per_sample_weights = per_sample_weights.float()
        ops.bounds_check_indices(
            *(self.rows_per_table, indices, offsets, self.bounds_check_mode_int),
            *(self.bounds_check_warning, per_sample_weights, metadata.B_offsets),
        )
        if force_cast_input_types:
            offsets = offsets.to(indices.dtype)
        return indices, offsets, per_sample_weights, metadata

    def __getstate__(self) -> dict[str, Any]:
        passes = [(tuple(batch), gradient) for batch, gradient in self._passes]
        state = super().__getstate__() | {"_passes": passes}
        del state["_tokens"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle(state)
        passes = [(Batch(*batch), gradient) for batch, gradient in state["_passes"]]
        super().__setstate__(state | {"_passes": passes})
        self._take_tokens()

    def _prepare_to_load(self, stored: dict[str, Any], notes: dict[str, Any]) -> list[str]:
        problems = super()._prepare_to_load(stored, notes)
        if stored and not problems:
            self._passes.clear()  # they are gradients of the weights that are being replaced
            self._is_accumulating = False
        return problems

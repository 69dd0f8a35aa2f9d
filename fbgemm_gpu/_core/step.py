"""The step: check, locate, look up; then sum by row, update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu._core import passes, scaling
from fbgemm_gpu._core.accumulation import Accumulator
from fbgemm_gpu._core.derivatives import Undifferentiated, followed_lookup, is_transformed
from fbgemm_gpu._core.errors import UsageError, ensure
from fbgemm_gpu._core.optimizer import RowOptimizer, has_values
from fbgemm_gpu._core.rows import Batch, Rows, RowSource, Tensors
from fbgemm_gpu._script_classes import direct_call
from fbgemm_gpu.kernels._memory import upload
from fbgemm_gpu.ops._checks import InputError, output_dtype_of, require_dims
from fbgemm_gpu.ops.tbe._bounds import WARNING, Reporter
from fbgemm_gpu.ops.tbe._plan import UNPOOLED
from fbgemm_gpu.ops.tbe.blocks import BatchSizes, blocks_of, check_ranks, flat_sizes, packed_size

ops = torch.ops.fbgemm
_lookup = ops._tbe_lookup.default
direct_lookup = direct_call(_lookup)
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)


def widened(integers: Tensor) -> Tensor:
    return integers.long() if integers.dtype in _NARROW_INTEGERS else integers


def sparse_gradient(gradient: Tensor, rows: Rows, batch: Batch) -> Tensor:
    """Of weights that are [all rows, dimension], summed by row."""
    weights = rows.weights
    numbers, sums = ops._tbe_row_gradients(rows.layout, *batch[:6], gradient, weights.shape[1])
    entries = numbers[None], sums.to(weights.dtype), weights.shape
    return torch.sparse_coo_tensor(*entries, is_coalesced=True, check_invariants=False)


def dense_gradient(layout: Tensor, gradient: Tensor, rows: Rows, batch: Batch) -> Tensor:
    """Of flat weights, which `layout` describes as FP32."""
    return ops._tbe_dense_gradient.default(rows.weights, layout, *batch[:6], gradient)


@dataclass
class Step:
    """Looks up features of the dimensions `dims`, and learns from the output's gradient.

    tensors: `warning` counts repairs. `trigger` is the weights if they take a gradient, and else a
        parameter that only makes the backward pass run; the tables train while it requires one.
    learner: an optimizer, or else what sums the gradient that is handed back.
    mask: changes a backward pass before the learner sees it.
    observer: is given each eager forward pass's indices, offsets, batch sizes and output.
    hooks: are given the output's gradient after each update.
    """

    dims: list[int]
    pooling: int
    bounds: int
    output_dtype: int
    tensors: Tensors
    source: RowSource
    learner: RowOptimizer | Callable[[Tensor, Rows, Batch], Tensor | None]
    accumulator: Accumulator | None = None
    mask: Callable[[Batch, Tensor], tuple[Batch, Tensor]] | None = None
    observer: Callable[[Tensor, Tensor, BatchSizes | None, Tensor], None] | None = None
    hooks: Sequence[Callable[[Tensor], None]] = ()

    def __post_init__(self) -> None:
        self._widest, self.counts_repairs = max(self.dims), Reporter(self.bounds).mode == WARNING
        self._width = self._widest if self.pooling == UNPOOLED else sum(self.dims)
        self._optimizer = self.learner if isinstance(self.learner, RowOptimizer) else None
        self._is_recomputed = False

    def __call__(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        wanted: Tensor | None = None,
        sizes: BatchSizes | None = None,
        output: Tensor | None = None,
        starts: Tensor | None = None,
        is_training: bool = True,
    ) -> Tensor:
        """wanted: [features], whose sample weights take a gradient; sizes: by feature and rank.

        With sizes, the flat result may go into `output`, each block at its place in `starts`.
        """
        blocks, size = None, 0
        if sizes is not None or output is not None or starts is not None:
            blocks, size = self.blocks_of(sizes, offsets, output, starts)
        if wanted is not None and wanted.shape != (len(self.dims),):
            raise UsageError(
                f"feature_requires_grad must have shape [{len(self.dims)}], not "
                f"{list(wanted.shape)}"
            )
        trigger = self.tensors["trigger"]
        inputs = widened(indices), widened(offsets), blocks, wanted, size, is_training
        if torch.compiler.is_compiling():
            return _Lookup.apply(trigger, per_sample_weights, output, self, *inputs)
        if not is_transformed():
            self._is_recomputed = self._is_recomputed or passes.may_be_recomputed()
            found = _apply_lookup(trigger, per_sample_weights, output, self, *inputs)
        elif self._optimizer is None and output is None:
            batch = self.batch(*inputs[:2], per_sample_weights, blocks)
            found = self.source.read(batch, partial(self._follow, size, wanted))
        else:
            raise NotImplementedError(
                "tables with a fused optimizer take only a plain backward pass"
            )
        if self.observer is not None:
            self.observer(indices, offsets, sizes, found)
        return found

    def batch(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        blocks: Tensor | None = None,
        warning: Tensor | None = None,
        is_training: bool = True,
    ) -> Batch:
        modes = self.pooling, self.bounds
        return Batch(indices, offsets, per_sample_weights, *modes, blocks, warning, is_training)

    def blocks_of(
        self,
        sizes: BatchSizes | None,
        offsets: Tensor,
        output: Tensor | None = None,
        starts: Tensor | None = None,
    ) -> tuple[Tensor | None, int]:
        """The `blocks` argument of the operators, and the size of the flat output."""
        if output is not None or starts is not None:
            ensure(
                output is not None and starts is not None and sizes is not None,
                "vbe_output, vbe_output_offsets and batch_size_per_feature_per_rank come together",
            )
        if sizes is None:
            return None, 0
        dims, dtype = self.dims, output_dtype_of(self.output_dtype)
        try:
            if output is not None:
                require_dims(output, "vbe_output", 1)
                if output.dtype != dtype:
                    raise InputError(f"vbe_output must be {dtype}, not {output.dtype}")
            check_ranks(sizes, len(dims), self.pooling)
            size = packed_size(sizes, dims) if output is None else output.shape[0]
            if torch.compiler.is_compiling() or type(offsets) is not Tensor:
                flat = flat_sizes(sizes, len(dims))
                return ops._tbe_blocks(offsets, flat, dims, starts, size), size
            return blocks_of(offsets, sizes, dims, starts, size), size
        except InputError as error:
            raise UsageError(str(error)) from None

    def _current(self, rows: Rows, batch: Batch) -> tuple[Rows, Batch, Tensor | None]:
        if self._optimizer is None:
            return rows, batch, None
        return self._optimizer.as_of_next_step(rows, batch, self._widest)

    def _look_up(self, output: Tensor | None, size: int, rows: Rows, batch: Batch) -> Tensor:
        rows, batch, decay = self._current(rows, batch)
        indices, offsets, factors, pooling, bounds, blocks, warning, _ = batch
        if decay is not None and pooling != UNPOOLED:
            if factors is None:
                factors = decay
            elif factors.shape == decay.shape:  # the lookup refuses any other shape
                factors = factors * decay
        arguments = rows.weights, rows.layout, indices, offsets, factors, pooling, bounds, warning
        if blocks is None:
            call = _lookup if torch.compiler.is_compiling() else direct_lookup
            call = partial(rows.through, "_tbe_lookup") if rows.through else call
            output = call(*arguments, False, self._width, self.output_dtype)
            if decay is not None and pooling == UNPOOLED:
                output *= decay[:, None]
            return output
        if output is None:
            output = rows.weights.new_empty(size, dtype=output_dtype_of(self.output_dtype))
        if rows.through:
            rows.through("_tbe_lookup_into", *arguments, blocks, output)
        else:
            ops._tbe_lookup_into.default(*arguments, blocks, output)
        return output

    def _follow(self, size: int, wanted: Tensor | None, rows: Rows, batch: Batch) -> Tensor:
        bags = (batch.offsets.shape[0] - 1) // len(self.dims)
        height = batch.indices.shape[0] if batch.pooling == UNPOOLED else bags
        shape = torch.Size((height, self._width) if batch.blocks is None else (size,))
        found = followed_lookup(shape.numel(), wanted, rows, batch)
        return found.view(shape).to(output_dtype_of(self.output_dtype))

    def _weigh(self, gradient: Tensor, wanted: Tensor | None, rows: Rows, batch: Batch) -> Tensor:
        """The gradient of the sample weights."""
        rows, batch, decay = self._current(rows, batch)
        if wanted is not None and batch.blocks is not None:
            gradient = ops._tbe_only_features(gradient, batch.blocks, wanted)
        elif wanted is not None:
            # Made on a GPU directly, the tensor would wait for the stream.
            dims = torch.tensor(self.dims, device="cpu")
            is_eager = has_values(wanted)
            dims = upload(dims, wanted.device) if is_eager else dims.to(wanted.device)
            columns = (wanted == 0).repeat_interleave(dims, output_size=self._width)
            gradient = gradient.masked_fill(columns.to(gradient.device), 0)
        lookups = rows.weights, rows.layout, *batch[:2], *batch[3:6]
        found = ops._tbe_sample_weight_gradient(*lookups, gradient)
        return found if decay is None else found * decay

    def _hand_back(
        self,
        weights: Tensor,
        gradient: Tensor,
        wanted: Tensor | None,
        trains: bool,
        weighs: bool,
        rows: Rows,
        batch: Batch,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of the weights, as the forward pass had them, and of the sample weights."""
        assert not isinstance(self.learner, RowOptimizer)
        rows = Rows(weights, rows.layout)
        if self.mask is not None:
            batch, gradient = self.mask(batch, gradient)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            # Through aliases, since one input may have been computed from the other.
            weights = torch.ops.aten.alias(weights)
            factors = torch.ops.aten.alias(batch.per_sample_weights) if weighs else batch[2]
            own = Rows(weights, rows.layout), batch._replace(per_sample_weights=factors)
            output, inputs = (
                self._follow(gradient.numel(), wanted, *own),
                [weights] * trains + [factors] * weighs,
            )
            found = torch.autograd.grad(
                output, inputs, gradient, create_graph=True, allow_unused=True
            )
            return found[0] if trains else None, found[-1] if weighs else None
        of_factors = self._weigh(gradient, wanted, rows, batch) if weighs else None
        return self.learner(gradient, rows, batch) if trains else None, of_factors

    def _train(
        self,
        trigger: Tensor,
        gradient: Tensor,
        wanted: Tensor | None,
        trains: bool,
        weighs: bool,
        batch: Batch,
        task: int | None,
    ) -> Tensor | None:
        """Returns the gradient of the sample weights. task: the pass whose end updates."""
        optimizer, scaler, of_factors = self._optimizer, None, None
        assert optimizer is not None
        if scaling.scalers:
            if not has_values(gradient):
                raise NotImplementedError("a saved program cannot be compiled for GradScaler")
            scaler = scaling.current()
        accepted = optimizer.accept(gradient if scaler is None else scaler._unscaled(gradient))
        if weighs:
            of_factors = self.source.read(batch, partial(self._weigh, accepted, wanted))
            of_factors = of_factors if scaler is None else scaler._rescaled(of_factors)
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                of_factors = Undifferentiated.apply(of_factors, gradient, trigger)
        if not trains:
            return of_factors
        if scaler is None and task is not None and has_values(gradient):
            passes.gather(task, id(self), self._learn_each, (batch, accepted))
        elif scaler is None:
            self._learn(batch, accepted)
        else:
            # By then the caller may have filled its tensors with the next batch.
            copies = (x.detach().clone() if isinstance(x, Tensor) else x for x in batch)
            scaler._postpone(partial(self._learn, Batch._make(copies), accepted))
        return of_factors

    def _learn(self, batch: Batch, gradient: Tensor) -> None:
        if self.mask is not None:
            batch, gradient = self.mask(batch, gradient)
        if self.accumulator is None:
            self.update(batch, gradient)
        else:
            self.accumulator.add(batch, gradient, self.dims, self.update)

    def _learn_each(self, lookups: list[tuple[Batch, Tensor]]) -> None:
        with torch.no_grad():
            for lookup in lookups:
                self._learn(*lookup)

    def update(self, batch: Batch, gradient: Tensor) -> None:
        assert self._optimizer is not None
        self.source.write(batch, partial(self._optimizer.update, gradient))
        for hook in self.hooks:
            hook(gradient)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        trigger: Tensor,
        factors: Tensor | None,
        output: Tensor | None,
        step: Step,
        indices: Tensor,
        offsets: Tensor,
        blocks: Tensor | None,
        wanted: Tensor | None,
        size: int,
        is_training: bool,
    ) -> Tensor:
        # Saved weights must not change before the backward pass, which a fused table's do.
        is_read = step._optimizer is None and factors is not None and factors.requires_grad
        ctx.save_for_backward(
            indices, offsets, factors, blocks, wanted, trigger if is_read else None
        )
        ctx.step, ctx.is_training, ctx.trigger = step, is_training, trigger
        ctx.task = passes.NO_PASS if torch.compiler.is_compiling() else passes.enclosing()
        warning = step.tensors["warning"]
        if torch.compiler.is_compiling() and not step.counts_repairs:
            # A graph that writes to none of its inputs is faster, and can be recomputed.
            warning = torch.empty_like(warning)
        batch = step.batch(indices, offsets, factors, blocks, warning, is_training)
        return step.source.read(batch, partial(step._look_up, output, size))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        indices, offsets, factors, blocks, wanted, _ = ctx.saved_tensors
        trains, weighs, chains = ctx.needs_input_grad[:3]
        batch = ctx.step.batch(indices, offsets, factors, blocks, None, ctx.is_training)
        step, needs = ctx.step, (ctx.trigger, gradient, wanted, trains, weighs)
        if step._optimizer is None:
            found = step.source.read(batch, partial(step._hand_back, *needs))
        else:
            # A recomputed lookup must find the rows that the first one did.
            waits = not torch.compiler.is_compiling() and step._is_recomputed
            found = None, step._train(*needs, batch, ctx.task if waits else None)
        return (*found, gradient if chains else None, *[None] * 7)


# What `apply` calls, after microseconds of work that only `torch.func` needs.
_apply_lookup = super(torch.autograd.Function, _Lookup).apply

"""PyTorch's two embedding modules, on the table kernels."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbgemm_gpu import _native
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.rows import Batch
from fbgemm_gpu._core.saving import stamped, unstamped
from fbgemm_gpu._pickling import PickledModule, published_in
from fbgemm_gpu.kernels import faults
from fbgemm_gpu.nn import _parameters as parameters
from fbgemm_gpu.nn._parameters import even_offsets, has_kernels, layout_of, step_of
from fbgemm_gpu.ops.tbe._bounds import FATAL, UNCHECKED
from fbgemm_gpu.ops.tbe._plan import MEAN, SUM, UNPOOLED


class BadIndex(IndexError, RuntimeError):
    """PyTorch raises one or the other, so either catches this."""


def _without(padding: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """What picks the indices that are no padding, and how many come before each place, [N + 1]."""
    kept = indices != padding
    before = F.pad(kept.cumsum(0), (1, 0))
    # Picking by a mask would wait for a GPU, so there the padding goes last, outside all bags.
    return kept if indices.is_cpu else (~kept).argsort(stable=True), before


def _skip_padding(padding: int, batch: Batch, gradient: Tensor) -> tuple[Batch, Tensor]:
    """As bags of one index or none, so that the gradient needs no copy."""
    kept, offsets = _without(padding, batch.indices)
    return Batch(batch.indices[kept], offsets, None, SUM, UNCHECKED, *batch[5:]), gradient


class Table(PickledModule):
    weight: Tensor
    sparse: bool
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool

    def _adopt(self) -> None:
        parameters.modules.add(self)
        weight = self._parameters.get("weight")
        if weight is not None and weight.is_contiguous():
            _native.advise_huge_pages(weight)
        if self.sparse:
            parameters.watch(weight)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return stamped(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(unstamped(state))
        self._adopt()

    def _settle(self) -> None:
        """Raises for bad input that a GPU has met."""
        if (weight := self._parameters.get("weight")) is not None and weight.is_cuda:
            faults.settle(weight)

    def _save_to_state_dict(self, *arguments: Any, **named: Any) -> None:
        self._settle()
        super()._save_to_state_dict(*arguments, **named)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._settle()
        super()._apply(fn, recurse)
        self._adopt()
        return self

    def reset_parameters(self) -> None:
        if self.weight.is_contiguous():
            _native.advise_huge_pages(self.weight)  # best before the first write
        super().reset_parameters()  # type: ignore[misc]

    def _renormalize(self, weight: Tensor, indices: Tensor) -> None:
        if self.max_norm is not None:
            arguments = weight.detach(), indices.contiguous(), self.max_norm, self.norm_type
            renormalize = partial(torch.embedding_renorm_, *arguments)
            parameters.change_rows(weight, renormalize, lambda: indices.flatten() % len(weight))

    def _compact(self, weight: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """The indices, table and padding index of a table of just the rows that are looked up.

        That gives a sparse gradient to what PyTorch has only a dense one for.
        """
        rows, ranks = indices.unique(return_inverse=True)
        padding = None
        if self.padding_idx is not None:
            padding = next(iter((rows == self.padding_idx).nonzero().flatten().tolist()), None)
        return (
            ranks.to(indices.dtype),
            F.embedding(rows, weight, self.padding_idx, sparse=True),
            padding,
        )


class Embedding(Table, nn.Embedding):
    """`torch.nn.Embedding`, whose gradient is by default sparse, and summed by row."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        *others: Any,
        **named: Any,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        super().__init__(num_embeddings, embedding_dim, *options, *others, **named)
        self._adopt()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, *others: Any, **named: Any) -> "Embedding":
        """With PyTorch's arguments, but `sparse` by default."""
        default: dict[str, Any] = {} if len(others) > 5 else {"sparse": True}
        return super().from_pretrained(embeddings, *others, **default | named)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            if parameters.leaves_graph(self):
                return parameters.outside_graph(Embedding.forward, self, input)
            weight = self.weight
            if parameters.is_eager(self, weight, input):
                return self._look_up(weight, input)
        else:
            weight = self.weight
        is_saved = torch.jit.is_scripting() or torch.jit.is_tracing()
        by_count = self.scale_grad_by_freq
        is_sparse = is_saved and self.sparse and not by_count
        return F.embedding(
            input, weight, self.padding_idx, self.max_norm, self.norm_type, by_count, is_sparse
        )

    def _look_up(self, weight: Tensor, indices: Tensor) -> Tensor:
        self._renormalize(weight, indices)
        if self.scale_grad_by_freq or not has_kernels(weight):
            return F.embedding(
                *self._compact(weight, indices), scale_grad_by_freq=self.scale_grad_by_freq
            )
        try:
            found = None
            if self.padding_idx is None or not (weight.requires_grad and torch.is_grad_enabled()):
                found = parameters.look_up_natively(weight, indices, None, UNPOOLED)
            return self._step(weight, indices) if found is None else found
        except faults.LateFault:
            raise
        except RuntimeError:
            outside = indices[(indices < 0) | (indices >= len(weight))]
            if not outside.numel():
                raise
            raise BadIndex(f"index {outside[0]} is out of range for {len(weight)} rows") from None

    def _step(self, weight: Tensor, indices: Tensor) -> Tensor:
        rows, dim = weight.shape
        mask = None if self.padding_idx is None else partial(_skip_padding, self.padding_idx % rows)
        step = step_of(weight, layout_of((rows,), dim, (0,), weight.dtype), UNPOOLED, FATAL, mask)
        found = step(indices.reshape(-1), even_offsets(1, indices.numel(), indices.device))
        return found.view(*indices.shape, dim)


class EmbeddingBag(Table, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, whose gradient is by default sparse, and summed by row."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        *others: Any,
        **named: Any,
    ) -> None:
        options = max_norm, norm_type, scale_grad_by_freq, mode, sparse
        super().__init__(num_embeddings, embedding_dim, *options, *others, **named)
        self._adopt()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, *others: Any, **named: Any) -> "EmbeddingBag":
        """With PyTorch's arguments, but `sparse` by default."""
        default: dict[str, Any] = {} if len(others) > 5 else {"sparse": True}
        return super().from_pretrained(embeddings, *others, **default | named)  # type: ignore[return-value]

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        factors = per_sample_weights
        if not torch.jit.is_scripting():
            if parameters.leaves_graph(self):
                return parameters.outside_graph(EmbeddingBag.forward, self, input, offsets, factors)
            weight = self.weight
            if parameters.is_eager(self, weight, input) and self._is_usual(input, offsets, factors):
                return self._look_up(weight, input, offsets, factors)
        else:
            weight = self.weight
        is_saved = torch.jit.is_scripting() or torch.jit.is_tracing()
        by_count = self.scale_grad_by_freq
        is_sparse = is_saved and self.sparse and not by_count and self.mode != "max"
        return F.embedding_bag(
            input, weight, offsets, self.max_norm, self.norm_type, by_count, self.mode, is_sparse,
            factors, self.include_last_offset, self.padding_idx,
        )  # fmt: skip

    def _is_usual(self, indices: Tensor, offsets: Tensor | None, factors: Tensor | None) -> bool:
        """PyTorch refuses most other calls, in words that its users know."""
        if factors is not None and (self.mode != "sum" or factors.shape != indices.shape):
            return False
        if offsets is None:
            return indices.dim() == 2
        return indices.dim() == offsets.dim() == 1 and offsets.shape[0] > self.include_last_offset

    def _look_up(
        self, weight: Tensor, indices: Tensor, offsets: Tensor | None, factors: Tensor | None
    ) -> Tensor:
        self._renormalize(weight, indices)
        if self.scale_grad_by_freq or self.mode not in ("sum", "mean") or not has_kernels(weight):
            ranks, rows, padding = self._compact(weight, indices)
            options = self.scale_grad_by_freq, self.mode, False, factors, self.include_last_offset
            return F.embedding_bag(ranks, rows, offsets, None, 2, *options, padding)
        pooling = SUM if self.mode == "sum" else MEAN
        if factors is None and self.padding_idx is None and not self.include_last_offset:
            found = parameters.look_up_natively(weight, indices, offsets, pooling)
            if found is not None:
                return found
        if offsets is not None and offsets.is_cpu:
            ensure(not offsets[0], "offsets[0] has to be 0")
        bounds, (height, dim) = FATAL, weight.shape
        if offsets is None:
            bags, length = indices.shape
            offsets, indices = even_offsets(bags, length, indices.device), indices.reshape(-1)
            factors = None if factors is None else factors.reshape(-1)
        elif not self.include_last_offset:
            offsets = torch.constant_pad_nd(offsets, (0, 1), indices.shape[0])
        else:
            bounds = UNCHECKED  # lets the last offset fall short, and refuses all else
        if self.padding_idx is not None:
            kept, before = _without(self.padding_idx % height, indices)
            if offsets.is_cpu:
                offsets = before.index_select(0, offsets)
            else:  # bad ones stay bad, for the kernel to report
                inside = offsets.clamp(0, indices.shape[0])
                offsets, bounds = before[inside].where(inside == offsets, offsets), UNCHECKED
            indices = indices[kept]
            factors = None if factors is None else factors[kept]
        layout = layout_of((height,), dim, (0,), weight.dtype)
        return step_of(weight, layout, pooling, bounds)(indices, offsets, factors)


published_in("fbgemm_gpu.nn", Embedding, EmbeddingBag)

"""Many named features, looked up together."""

import zlib
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fbgemm_gpu._core.errors import ensure, whole_number
from fbgemm_gpu._pickling import PickledModule, published_in
from fbgemm_gpu.kernels._memory import upload
from fbgemm_gpu.nn import _parameters as parameters
from fbgemm_gpu.nn._embedding import EmbeddingBag
from fbgemm_gpu.ops.tbe._plan import MEAN, SUM

Bags = tuple[Tensor, Tensor | None, Tensor | None]  # as `EmbeddingBag` takes them


def _bags_of(name: str, batch: Any) -> Bags:
    try:
        given = batch[name]
    except KeyError:
        raise KeyError(f"the batch lacks the feature {name!r}") from None
    if isinstance(given, Tensor):
        return given[:, None] if given.dim() == 1 else given, None, None
    parts = given if isinstance(given, tuple | list) else ()
    if 0 < len(parts) <= 3 and all(isinstance(x, Tensor) for x in parts if x is not None):
        offsets, factors = (*given, None, None)[1:3]
        return given[0], offsets, factors
    if not hasattr(given, "weights_or_none"):
        ensure(False, f"{name} must be a tensor of ids, or tensors (ids, offsets[, weights])")
    return given.values(), given.offsets()[:-1], given.weights_or_none()


def _joined(features: dict[str, Bags]) -> Bags:
    """The bags of all features, end to end."""
    ids, starts, sizes = [], [], {}
    for name, (indices, offsets, factors) in features.items():
        if indices.dim() != (2 if offsets is None else 1) or (
            offsets is not None and offsets.dim() != 1
        ):
            ensure(False, f"{name} must be ids [B] or [B, L], or ids [N] with offsets [B]")
        if factors is not None and factors.shape != indices.shape:
            ensure(
                False, f"{name} has ids {list(indices.shape)}, but weights {list(factors.shape)}"
            )
        if offsets is None:
            offsets = parameters.even_offsets(
                indices.shape[0] - 1, indices.shape[1], indices.device
            )
        ids.append(indices.flatten())
        starts.append(offsets)
        sizes[name] = offsets.shape[0]
    if len(set(sizes.values())) > 1:
        ensure(False, f"the features' batch sizes differ: {sizes}")
    table = torch.stack(starts)
    bases = upload([*accumulate((x.shape[0] for x in ids), initial=0)], table.device)
    stacked = table + bases[:-1, None]
    if table.is_cpu:
        torch._assert_async(~table[:, :1].any(), "the offsets of every feature must start at 0")
    else:  # for the kernel to report: an assertion would end the GPU's context
        stacked.masked_fill_(table[:, :1] != 0, -1)
    weights = None
    if any(bags[2] is not None for bags in features.values()):
        weights = torch.cat([
            x.new_ones(x.numel(), dtype=torch.float32) if own is None else own.flatten()
            for x, _, own in features.values()
        ])  # fmt: skip
    return torch.cat(ids), torch.cat([stacked.flatten(), bases[-1:]]), weights


class EmbeddingBagCollection(PickledModule):
    """Named tables and features. All tables of one dimension share a parameter, and one call.

    Args:
        tables: each table's (rows, dimension), by name.
        features: each feature's table, in the order of the output; by default its namesake.
        mode: "sum" or "mean".

    Attributes:
        columns: each feature's slice of the output.
    """

    shapes: Tensor

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        features: Mapping[str, str] | None = None,
        mode: str = "sum",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        ensure(mode in ("sum", "mean"), f"mode must be 'sum' or 'mean', not {mode!r}")
        self.mode, self.features = (
            mode,
            dict({t: t for t in tables} if features is None else features),
        )
        unmatched = sorted(set(self.features.values()) ^ set(tables))
        ensure(
            tables and not unmatched,
            f"each table needs a feature, and each feature a table: see {unmatched}",
        )
        # By dimension, each table's rows. Sorted, so that a checkpoint fits any order of arguments.
        self._stacked: dict[int, dict[str, int]] = {}
        for name, (rows, dim) in sorted(tables.items()):
            stack = self._stacked.setdefault(whole_number(dim, f"the dimension of {name}", 1), {})
            stack[name] = whole_number(rows, f"the rows of {name}", 1)
        self.stacks = nn.ModuleDict({
            str(dim): EmbeddingBag(sum(own.values()), dim, mode=mode, device=device, dtype=dtype)
            for dim, own in self._stacked.items()
        })  # fmt: skip
        ends = [*accumulate((tables[table][1] for table in self.features.values()), initial=0)]
        self.columns = dict(zip(self.features, map(slice, ends, ends[1:]), strict=True))
        self.register_buffer("shapes", torch.tensor(self._shapes(), device=device))

    def _shapes(self) -> list[list[int]]:
        return [
            [zlib.crc32(name.encode()), rows, dim]
            for dim, own in self._stacked.items()
            for name, rows in own.items()
        ]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.shapes = torch.tensor(self._shapes(), device=self.shapes.device)  # after `to_empty`
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        stored = state_dict.get(f"{prefix}shapes")
        if stored is not None and not stored.is_meta and stored.tolist() != self._shapes():
            raise RuntimeError(
                f"the checkpoint's tables have other names or shapes than {self.extra_repr()}"
            )
        super()._load_from_state_dict(state_dict, prefix, *others)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{n}={(r, d)}" for d, own in self._stacked.items() for n, r in own.items()
        )

    def table(self, name: str) -> Tensor:
        """A view of one table, [rows, dimension]."""
        stack, part = self._stack_of(name)
        return stack.get_parameter("weight")[part.start : part.stop]

    def _stack_of(self, name: str) -> tuple[nn.Module, range]:
        for dim, own in self._stacked.items():
            first = 0
            for other, rows in own.items():
                if other == name:
                    return self.stacks[str(dim)], range(first, first + rows)
                first += rows
        raise KeyError(f"there is no table {name!r}")

    def forward(self, batch: Any) -> Tensor:
        """Pools B bags of each feature, into [B, sum of their dimensions].

        Args:
            batch: a `KeyedJaggedTensor`, or a mapping that has for each feature ids [B] or [B, L],
                or the arguments of an `EmbeddingBag`: (ids, offsets) or (ids, offsets, weights).
        """
        stacks: list[Any] = list(self.stacks.values())
        if any(parameters.leaves_graph(stack) for stack in stacks):
            return parameters.outside_graph(EmbeddingBagCollection.forward, self, batch)
        given = {name: _bags_of(name, batch) for name in self.features}
        ensure(
            self.mode == "sum" or all(bags[2] is None for bags in given.values()),
            "weights need the mode 'sum'",
        )
        probe = next(iter(given.values()))[0]
        if all(
            parameters.is_eager(x, x.weight, probe) and parameters.has_kernels(x.weight)
            for x in stacks
        ):
            return self._look_up(given)
        pooled = [
            F.embedding_bag(
                ids,
                self.table(self.features[name]),
                offsets,
                mode=self.mode,
                per_sample_weights=factors,
            )
            for name, (ids, offsets, factors) in given.items()
        ]
        return torch.cat(pooled, 1)

    def _look_up(self, given: dict[str, Bags]) -> Tensor:
        parts: dict[str, Tensor] = {}
        for dim, own in self._stacked.items():
            numbers = {name: number for number, name in enumerate(own)}
            tables = {name: numbers[table] for name, table in self.features.items() if table in own}
            weight: Any = self.stacks[str(dim)].weight
            layout = parameters.layout_of(
                tuple(own.values()), dim, tuple(tables.values()), weight.dtype
            )
            step = parameters.step_of(weight, layout, SUM if self.mode == "sum" else MEAN)
            indices, offsets, factors = _joined({name: given[name] for name in tables})
            assert offsets is not None
            found = step(indices, offsets, factors)
            if len(self._stacked) == 1:
                return found
            parts |= zip(tables, found.split(dim, 1), strict=True)
        return torch.cat([parts[name] for name in self.features], 1)


published_in("fbgemm_gpu.nn", EmbeddingBagCollection)

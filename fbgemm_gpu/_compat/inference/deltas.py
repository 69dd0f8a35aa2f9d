"""Applies deltas to the inference module, whose tables have all of their rows."""

from typing import Any

import torch

from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.tables import state_of
from fbgemm_gpu._storage.delta import Delta
from fbgemm_gpu.ops._atomic import EXCLUSIVE


def apply_delta(module: Any, data: bytes) -> None:
    delta, features = Delta.from_bytes(data), module._features()
    with EXCLUSIVE:
        *position, state = vars(module).get("_delta_position", (0, 0, None))
        is_untouched = state == state_of(module._own_weights())  # by a load or an assignment
        delta.require_fits(features, position if is_untouched else [0, 0])
        parts = []
        for own, (_, ids, removed, rows) in zip(features, delta.tables, strict=True):
            ensure(
                not len(removed) and (delta.since or module._is_remapped or len(ids) == own.rows),
                f"the delta is not of a fixed table of {own.rows} rows, as table {own.table} is",
            )
            padded = torch.nn.functional.pad(rows, (0, own.stride - own.row_bytes))
            parts.append((torch.full_like(ids, own.table), ids, padded.view(-1)))
        module.initialize_weights()
        module.embedding_inplace_update_internal(*map(torch.cat, zip(*parts, strict=True)))
        module._delta_position = delta.stream, delta.until, state_of(module._own_weights())

"""What a table's kernels find wrong, which the host hears of at a later call so as not to wait.

The kernels write to the host's memory, and only if something is wrong. A sound call costs neither
a launch nor a copy.
"""

import warnings
from collections import defaultdict, deque

import torch
from torch import Tensor

from fbgemm_gpu._weak import when_collected
from fbgemm_gpu.kernels._memory import is_capturing, shared
from fbgemm_gpu.ops._checks import InputError

# The entries of a record. A bad offset has the table -1.
IS_BAD, TABLE, POSITION, VALUE, LIMIT, HAS_SKIPPED = range(6)
# A kernel may outlive its tables, so a record's memory is never freed, and rests before its reuse.
_RESTING = 256
_spare: defaultdict[torch.device, deque[tuple[Tensor, Tensor]]] = defaultdict(deque)


class LateFault(InputError, IndexError):
    """PyTorch's own modules raise `IndexError` for a bad index."""


class Faults:
    """`record` is what the kernels are given."""

    def __init__(self, device: torch.device) -> None:
        spare = _spare[device]
        if len(spare) > _RESTING:
            host, self.record = spare.popleft()
        else:
            host, self.record = shared(torch.zeros(6, dtype=torch.int64, device="cpu"), device)
        self._entries = host.numpy()
        self._entries[:] = 0
        self.was_asked = False  # by a check that the same call made before its lookup
        when_collected(self, spare.append, (host, self.record))

    def report(self, waits: bool = False) -> None:
        """Raises the first fault since the last report, of those that the GPU has come to."""
        entries, device = self._entries, self.record.device
        if not (waits or entries[IS_BAD] or entries[HAS_SKIPPED]) or is_capturing(device):
            return
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        is_bad, table, position, value, limit, has_skipped = entries.tolist()
        entries[:] = 0
        if is_bad and table < 0:
            raise LateFault(
                f"in an earlier call on the GPU, offsets[{position}] was {value}, but offsets must "
                f"rise from 0 to the number of indices, {limit}. That batch trained no row"
            )
        if is_bad:
            raise LateFault(
                f"in an earlier call on the GPU, indices[{position}] was {value}, but table "
                f"{table} has {limit} rows. That index read zeros and trained no row"
            )
        if has_skipped:
            warnings.warn(
                "fbgemm: the gradient of some rows overflowed, so they were left as they are. "
                "`skipped_rows` counts them, and later ones.",
                stacklevel=2,
            )


def attached_to(tensor: Tensor) -> Faults | None:
    # PyTorch keeps a storage's Python object, and so this attribute, while any tensor uses it.
    return getattr(tensor.untyped_storage(), "_faults", None)


def attach(faults: Faults, tensor: Tensor) -> None:
    tensor.untyped_storage()._faults = faults  # type: ignore[attr-defined]


def of(weights: Tensor) -> Faults:
    """Those of these tables. Any program that holds the weights hears of them."""
    if (faults := attached_to(weights)) is None:
        attach(faults := Faults(weights.device), weights)
    return faults


def settle(weights: Tensor) -> None:
    """Waits for the tables' kernels, and reports what they found."""
    if type(weights) in (Tensor, torch.nn.Parameter) and (faults := attached_to(weights)):
        faults.report(waits=True)

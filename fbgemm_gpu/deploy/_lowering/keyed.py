"""What a model is given for a KeyedJaggedTensor while it is exported.

TorchRec's own splits its values by sizes that it reads from the lengths, which leaves no trace of
which feature went where. This one picks features with an operator that names them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import is_fake
from torchrec import JaggedTensor, KeyedJaggedTensor


class TracedFeatures(KeyedJaggedTensor):
    def __init__(
        self, keys: list[str], source: tuple[Any, ...], chosen: list[int], is_picked: bool = True
    ) -> None:
        """source: the request's values, weights, and lengths [F, B]; chosen: these features."""
        values, weights, lengths, offsets = torch.ops.fbgemm_deploy.features(
            *source, chosen, is_picked
        )
        weights = None if source[1] is None else weights
        super().__init__(keys, values, weights, lengths, offsets, stride=source[2].shape[1])
        self._source, self._chosen = source, chosen
        #: Whether the model has picked features by their positions alone.
        self.is_read_by_position = self._has_told_keys = False

    def keys(self) -> list[str]:
        self._has_told_keys = True
        return self._keys

    def _pick(self, positions: Any) -> "TracedFeatures":
        keys, chosen = ([own[i] for i in positions] for own in (self._keys, self._chosen))
        return TracedFeatures(keys, self._source, chosen)

    def permute(self, indices: list[int], indices_tensor: Any = None) -> KeyedJaggedTensor:
        self.is_read_by_position |= not self._has_told_keys
        return self._pick(indices)

    def split(self, segments: list[int]) -> list[KeyedJaggedTensor]:
        self.is_read_by_position = True
        ends = [sum(segments[: i + 1]) for i in range(len(segments))]
        return [
            self._pick(range(end - size, end)) for size, end in zip(segments, ends, strict=True)
        ]

    def __getitem__(self, key: str) -> JaggedTensor:
        one = self._pick([self._keys.index(key)])
        return JaggedTensor(one._values, one._weights, one._lengths, one._offsets)

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        return {key: self[key] for key in self._keys}

    def to(self, device: Any, non_blocking: bool = False, dtype: Any = None) -> KeyedJaggedTensor:
        is_here = torch.device(device).type == "cpu" and dtype is None
        return self if is_here else super().to(device, non_blocking, dtype)


@contextmanager
def all_traced() -> Iterator[None]:
    """Does the same for those that a model builds. Other threads' real ones are left alone."""

    def traced(name: str) -> Any:
        original = getattr(KeyedJaggedTensor, name)

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_fake(self._values) or self.variable_stride_per_key() or not self._keys:
                return original(self, *args, **kwargs)
            keys = list(self._keys)
            source = self._values, self._weights, self.lengths().view(len(keys), -1)
            features = TracedFeatures(keys, source, list(range(len(keys))))
            return getattr(features, name)(*args, **kwargs)

        return method

    names = ("permute", "split", "to_dict", "__getitem__")
    with mock.patch.multiple(KeyedJaggedTensor, **{name: traced(name) for name in names}):
        yield

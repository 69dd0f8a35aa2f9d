"""What all table modules do when they are saved, loaded or given memory."""

import logging
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from fbgemm_gpu import _native
from fbgemm_gpu._core.saving import STAMP, stamped, version_problem
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu._pickling import PickledModule
from fbgemm_gpu.kernels import faults, mirrors
from fbgemm_gpu.ops._atomic import to_the_end

StateDict = dict[str, Any]


def differs(stored: Tensor, own: Tensor) -> bool:
    return not stored.is_meta and stored.tolist() != own.tolist()


class TableModule(PickledModule):
    """A module whose `_descriptions()` are buffers that follow from its constructor's arguments."""

    current_device: torch.device
    _tables: Tables
    _layout: Tensor
    _PARTS: tuple[str, ...] = ()  # attributes that `_restore_derived` makes, which no pickle holds

    def log(self, msg: str) -> None:
        """Logs a message under the module's `uuid`."""
        logging.getLogger("fbgemm_gpu").info("[TBE=%s] %s", getattr(self, "uuid", ""), msg)

    def _descriptions(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _register_descriptions(self) -> None:
        for name, values in self._descriptions().items():
            self.register_buffer(name, values.to(self.current_device))

    def _own_weights(self) -> Tensor:
        raise NotImplementedError

    def _has_a_row_for_each_id(self) -> bool:
        """Whether `_own_weights()` holds each id's row where `_layout` says."""
        return True

    def _settle(self) -> None:
        """Hears what a GPU has found and done since the last call. It may raise for bad input."""
        if (rounding := getattr(self, "rounding", None)) is not None:
            mirrors.settle(rounding)
        faults.settle(self._own_weights())

    def _notes(self) -> dict[str, Any]:
        """What goes into a state dict's metadata, as FBGEMM has no key for it."""
        return {}

    def _prepare_to_load(self, stored: StateDict, notes: dict[str, Any]) -> list[str]:
        """Returns why `stored` does not fit, or else adapts it and the module to each other."""
        raise NotImplementedError

    def _mismatches(self, stored: StateDict, *names: str) -> list[str]:
        own = self._descriptions()
        return [
            f"{name} is {stored[name].tolist()} in the checkpoint, but {own[name].tolist()} here"
            for name in names
            if name in stored and differs(stored[name], own[name])
        ]

    def _shape_mismatches(self, stored: StateDict, *exempt: str) -> list[str]:
        return [
            f"size mismatch for {name}: {list(stored[name].shape)} in the checkpoint, but "
            f"{list(own.shape)} here"
            for name, own in (self._parameters | self._buffers).items()
            if own is not None
            and name in stored
            and not name.startswith(exempt)
            and stored[name].shape != own.shape
        ]

    def _restore_derived(self, was_meta: bool) -> None:
        """Called when the module has got new memory, which may hold anything."""
        weights = self._own_weights()
        self.current_device = weights.device
        _native.advise_huge_pages(weights)
        if was_meta and not weights.is_meta:
            self._register_descriptions()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._settle()
        was_meta = self._own_weights().is_meta
        super()._apply(fn, recurse)
        self._restore_derived(was_meta)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._settle()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            notes = stamped(self._notes())
            destination._metadata.setdefault(prefix[:-1], {}).update(notes)

    def _load_from_state_dict(
        self,
        state_dict: StateDict,
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        stored = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        problems = [f"{k} is no tensor" for k, v in stored.items() if not isinstance(v, Tensor)]
        problems += filter(None, [version_problem(local_metadata)])
        load = super()._load_from_state_dict
        was_meta = self._own_weights().is_meta

        def load_whole() -> tuple[()]:
            own = dict(stored)
            # PyTorch would copy the entries that fit, and leave the tables half loaded.
            if found := problems or self._prepare_to_load(own, local_metadata):
                error_msgs.extend(f"{prefix[:-1] or type(self).__name__}: {text}" for text in found)
                return ()
            adapted = {prefix + name: tensor for name, tensor in own.items()}
            load(adapted, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
            self._restore_derived(was_meta)
            return ()

        to_the_end([load_whole])

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        # Private classes stay out of a pickle, which later releases must be able to open.
        state = {k: v for k, v in super().__getstate__().items() if k not in self._PARTS}
        return stamped(state | {"_tables": astuple(self._tables)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        if STAMP not in state:
            raise RuntimeError(
                "this module was pickled by FBGEMM, whose insides differ: save its state_dict "
                "there, or script it"
            )
        if problem := version_problem(state):
            raise RuntimeError(problem)
        # `map_location` moves every tensor, but those outside the buffers belong on the CPU.
        state = {
            name: value.cpu()
            if name in _ON_CPU and isinstance(value, Tensor) and not value.is_meta
            else value
            for name, value in self._upgraded(state).items()
            if name != STAMP
        }
        super().__setstate__(state | {"_tables": Tables(*state["_tables"])})
        self._restore_derived(was_meta=False)

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        """A pickle of any older format, in the present one."""
        return state


_ON_CPU = (
    *("_layout", "_table_layout", "_gradient_layout", "_settings", "_schedule", "_frozen"),
    *("rounding", "learning_rate_tensor"),
)

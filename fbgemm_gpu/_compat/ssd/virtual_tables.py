"""Finds the key-value tables of a TorchRec model, and lets its `load_state_dict` fill them."""

import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn

from fbgemm_gpu._compat.ssd.materialized import PartiallyMaterializedTensor
from fbgemm_gpu._compat.ssd.windows import StoredTable
from fbgemm_gpu._core.errors import ensure

_WRAPPERS, _HOLDERS = ("module", "_dmp_wrapped_module"), ("embedding_bags", "embeddings")


def _all_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, module
    for name, child in module.named_children():
        yield from _all_modules(child, path if name in _WRAPPERS else f"{path}{name}.")
    # TorchRec keeps its kernels out of the tree of modules.
    for lookup in getattr(module, "_lookups", ()):
        yield from ((path, found) for _, found in _all_modules(lookup))


def key_value_modules(model: nn.Module) -> list[tuple[str, Any]]:
    ours = ((path, own) for path, own in _all_modules(model) if hasattr(type(own), "_load_table"))
    return [(path, own) for path, own in ours if own.kv_zch_params]


def forget_listed_rows(model: nn.Module) -> None:
    """TorchRec would keep its list of rows until the next lookup, and save those."""
    for _, module in _all_modules(model):
        if hasattr(module, "_split_weights_res"):
            module._split_weights_res = None


def _saved_table(value: Any) -> StoredTable | None:
    shards = value.local_shards() if hasattr(value, "local_shards") else []
    is_ours = len(shards) == 1 and type(shards[0].tensor) is PartiallyMaterializedTensor
    return shards[0].tensor.wrapped if is_ours else None


def _load(sharded: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """TorchRec's own hook comes next, and throws these entries away."""
    holder, loads = next(name for name in _HOLDERS if hasattr(sharded, name)), []
    # With staged tensors a loader is at work, which ends with `apply_state_dict`.
    for module in (own for _, own in key_value_modules(sharded) if not own._staged):
        for number, name in enumerate(module.table_names):
            # TorchRec's constructor passes the unsharded model's tensors, which are not meant.
            if saved := _saved_table(state.get(key := f"{prefix}{holder}.{name}.weight")):
                own = module._table(number)
                ensure(
                    (saved.base, saved.rows) == (own.base, own.rows),
                    f"{key} is not this rank's part of the table. At another world size, use "
                    "save_key_value_tables and load_key_value_tables",
                )
                loads.append((module, number, saved))
    for module, number, saved in loads:
        module._load_table(number, saved)
    forget_listed_rows(sharded)


def _on_submodule(parent: nn.Module, name: str, _: nn.Module) -> None:
    is_sharded = name in _HOLDERS and name not in parent._modules and "_lookups" in vars(parent)
    if is_sharded and key_value_modules(parent):
        parent.register_load_state_dict_pre_hook(_load)


@cache
def _watch_modules() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_submodule)


def watch_for_owner() -> None:
    """For a new module: if TorchRec is making it, its sharded collection is named only later."""
    if "torchrec" in sys.modules:
        _watch_modules()

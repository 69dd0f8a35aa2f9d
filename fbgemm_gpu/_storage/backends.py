"""Chooses a module's store from its constructor's options."""

import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch

from fbgemm_gpu._core.errors import whole_number
from fbgemm_gpu._storage.rocksdb import RocksStore, Tuning
from fbgemm_gpu._storage.stores import StorageError


def refuse_services(**options: Any) -> None:
    for name, value in options.items():
        if value:
            raise NotImplementedError(f"{name} needs a service that only Meta has")


def checked_tuning(**options: int) -> Tuning:
    """From the options that fill the fields of `Tuning`, in their order."""
    least = 1, 1, 1, 0, 0
    return Tuning(*map(whole_number, options.values(), options, least))


def store_name(unique_id: int, table_names: list[str] | None = None, group: Any = None) -> str:
    """TorchRec gives all modules one directory, so each has a folder named for its tables."""
    name = "embedding-store"
    if table_names:
        name += f"-{zlib.crc32(repr(list(table_names)).encode()):08x}"
    if unique_id >= 0:
        name += f"-id{unique_id}"
    if group is not None and torch.distributed.get_world_size() > 1:
        name += f"-rank{torch.distributed.get_rank()}"
    return name


def first_seed(name: str) -> int:
    # Drawing one would shift the numbers that the rest of a seeded program gets. The name keeps
    # the shards of a table from starting alike.
    return (torch.initial_seed() + (zlib.crc32(name.encode()) << 31)) % 2**63


def directory_for(directories: str | os.PathLike[str], name: str, must_exist: bool = False) -> Path:
    """Commas part several directories: that which has the store, or else one chosen by its name."""
    text = os.fspath(directories)
    listed = [Path(own).expanduser().absolute() for own in text.split(",") if own or not text]
    for parent in (*listed, Path(text).expanduser().absolute()):
        if (parent / "store.json").exists() and (parent / "lock").exists():
            raise StorageError(
                f"{parent} is a store's own folder: give the directory that holds it"
            )
        if (parent / name).exists():
            return parent
    if must_exist or not listed:
        raise StorageError(f"there is no store {name} in {text}")
    return listed[zlib.crc32(name.encode()) % len(listed)]


def open_on_disk(
    directory: str | os.PathLike[str],
    name: str,
    size: int,
    tables: dict[str, Any],
    notes: dict[str, Any],
    tuning: Tuning,
    is_temporary: bool,
) -> RocksStore:
    parent = directory_for(directory, name)
    if is_temporary:
        parent.mkdir(parents=True, exist_ok=True)
        parent = Path(tempfile.mkdtemp(dir=parent))
    return RocksStore(parent / name, size, tables, notes, tuning, is_temporary)

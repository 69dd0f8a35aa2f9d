"""Checkpoints of key-value tables that load at any world size."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from torch import nn

from fbgemm_gpu._compat.ssd.virtual_tables import forget_listed_rows, key_value_modules
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._storage.folder import sync_all
from fbgemm_gpu._storage.rowmap import chunks

# Raise it when the files change, and keep reading the older ones.
FORMAT_VERSION = 1


def _tables(model: nn.Module, directory: str | os.PathLike[str]) -> list[tuple[Path, Any, int]]:
    """Each table's folder, its module, and its number there."""
    tables = [
        (Path(directory, quote(f"{path}{name}", safe="")), module, table)
        for path, module in key_value_modules(model)
        for table, name in enumerate(module.table_names or range(len(module.embedding_specs)))
    ]
    ensure(tables, "the model has no key-value table")
    return tables


def _own_ids(module: Any, table: int) -> range:
    count, size = module._buckets[table]
    return range(module._bases[table], module._bases[table] + count * size)


def _columns(module: Any, table: int) -> np.ndarray:
    """The bytes of a record that the table uses, whatever the dimensions of those beside it."""
    fields, dim = module._rows.layout.fields.values(), module._tables.dims[table]
    return np.concatenate([np.arange(own.size(dim)) + own.start for own in fields])


def save_key_value_tables(model: nn.Module, directory: str | os.PathLike[str]) -> None:
    """Writes this rank's rows of each key-value table in a model, with their states and usage.

    Every rank calls it between two steps, with the same new directory. Unlike a state dict,
    this loads at any world size.
    """
    for folder, module, table in _tables(model, directory):
        rows, window = module._rows, module._table(table)
        own, columns = _own_ids(module, table), _columns(module, table)
        shard = folder / f"{own.start}-{own.stop}"
        ensure(not shard.exists(), f"{shard} exists already: give each checkpoint a new directory")
        shard.mkdir(parents=True)
        with rows.lock, (shard / "rows.bin").open("wb") as file:
            ids = window.existing()
            for part in chunks(len(ids), rows.size):
                file.write(rows.read(window.pairs_of(ids[part]))[0].take(columns, 1))
            notes = {"format": FORMAT_VERSION, "dimension": window.dim, **module._record_kind()}
            notes |= {"rows": len(ids), "progress": module._notes()}
        (shard / "ids.bin").write_bytes((ids + window.base).tobytes())
        sync_all(shard)
        (shard / "shard.json").write_text(json.dumps(notes))  # last: it marks the shard as whole
        sync_all(shard)


def _checked_shards(folder: Path, module: Any, table: int) -> list[tuple[Path, dict[str, Any]]]:
    """Those that have ids of this rank. Together they must have all of them."""
    own, shards = _own_ids(module, table), []
    ranges = sorted(
        tuple(map(int, file.parent.name.split("-"))) for file in folder.glob("*/shard.json")
    )
    reached = own.start
    for start, stop in ranges:
        if start <= reached < min(stop, own.stop):
            shard, reached = folder / f"{start}-{stop}", stop
            shards.append((shard, json.loads((shard / "shard.json").read_bytes())))
    ensure(reached >= own.stop, f"{folder} has no whole shard with the id {reached}")
    for shard, notes in shards:
        ensure(
            notes["format"] <= FORMAT_VERSION,
            f"{shard} has format {notes['format']}, but this release reads up to {FORMAT_VERSION}",
        )
        for name, value in (
            module._record_kind() | {"dimension": module._tables.dims[table]}
        ).items():
            ensure(notes[name] == value, f"{shard} has {name} {notes[name]}, but the model {value}")
        for name, size in ("ids.bin", 8), ("rows.bin", len(_columns(module, table))):
            is_whole = (shard / name).stat().st_size == notes["rows"] * size
            ensure(is_whole, f"{shard / name} is cut short")
        # TorchRec sends an id past `num_embeddings` to a row that depends on the world size.
        start, stop = map(int, shard.name.split("-"))
        if (start, stop) != (own.start, own.stop):
            ids = np.fromfile(shard / "ids.bin", np.int64)
            ensure(
                ((ids >= start) & (ids < stop)).all(),
                f"{shard} has ids outside its buckets, so only the world size that saved it "
                "loads it",
            )
    return shards


def load_key_value_tables(model: nn.Module, directory: str | os.PathLike[str]) -> None:
    """Replaces this rank's rows by its share of what `save_key_value_tables` wrote.

    The world size may differ. A checkpoint that is incomplete or of other tables changes nothing.
    """
    tables = [(*own, _checked_shards(*own)) for own in _tables(model, directory)]
    for _, module, table, shards in tables:
        rows, window = module._rows, module._table(table)
        own, columns = _own_ids(module, table), _columns(module, table)
        with rows.lock:
            rows.delete(window.pairs_of(window.existing()))
            for shard, notes in shards:
                ids = np.fromfile(shard / "ids.bin", np.int64)
                is_own = shard.name == f"{own.start}-{own.stop}"
                begin, end = (
                    (0, len(ids)) if is_own else np.searchsorted(ids, [own.start, own.stop])
                )
                with (shard / "rows.bin").open("rb") as file:
                    file.seek(int(begin) * len(columns))
                    for part in chunks(end - begin, rows.size):
                        local = window.pairs_of(ids[begin:end][part] - window.base)
                        records = rows.create(local)
                        stored = np.fromfile(file, np.uint8, len(local) * len(columns))
                        records[:, columns] = stored.reshape(len(local), -1)
                        rows.write(local, records)
                # Ranks that share a saved shard must not draw the same new rows.
                seeds = {} if is_own else {"first_values": module._notes()["first_values"]}
                module._resume(notes["progress"] | seeds)
    forget_listed_rows(model)

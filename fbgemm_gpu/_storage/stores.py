"""What all keepers of records share: the arrays that they take, and their error."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]  # [ids], or where tables share a map [ids, 2]: a table and an id
Records = NDArray[np.uint8]  # [ids, bytes]
Mask = NDArray[np.bool_]


class StorageError(RuntimeError, OSError):
    """A store cannot be opened, read or written."""


def paired(tables: Ids | int, ids: Ids) -> Ids:
    keys = np.empty((len(ids), 2), np.int64)
    keys[:, 0], keys[:, 1] = tables, ids
    return keys


def without_tables(ids: Ids) -> Ids:
    return ids if ids.ndim == 1 else ids[:, 1]


def distinct(ids: Ids) -> Ids:
    """Ascending, and pairs first by table. `np.unique` hashes, and takes ten times as long."""
    if len(ids) < 2:
        return ids.copy()
    if ids.ndim == 2:
        ids = ids.take(ids[:, 1].argsort(), 0)
        ids = ids.take(ids[:, 0].astype(np.int16).argsort(kind="stable"), 0)
        changes = ids[1:] != ids[:-1]
        return ids.compress(np.append(True, changes[:, 0] | changes[:, 1]), 0)
    ids = np.sort(ids)
    return ids[np.append(True, ids[1:] != ids[:-1])]

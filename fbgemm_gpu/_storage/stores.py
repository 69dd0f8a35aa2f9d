"""What all keepers of records share: the arrays that they take, and their error."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Records = NDArray[np.uint8]  # [ids, bytes]
Mask = NDArray[np.bool_]


class StorageError(RuntimeError, OSError):
    """A store cannot be opened, read or written."""


def distinct(ids: Ids) -> Ids:
    """As `np.unique`, which hashes, and takes ten times as long."""
    ids = np.sort(ids)
    return ids[np.append(True, ids[1:] != ids[:-1])[: len(ids)]]

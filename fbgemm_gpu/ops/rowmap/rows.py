"""A map is a list of tensors: 4 int64 counts, int32 buckets [B, 16], int64 headers [slots, 2], and
any uint8 planes [slots, bytes]. A header is an id and its usage. A record is an item of each plane.

A map that tables share ends in each slot's table, int8 or int16 [slots, 1]. Its ids are [N, 2]: a
table, which is below the largest number of that type, and an id.
"""

import torch
from torch import Tensor

from fbgemm_gpu.ops._checks import output_dtype_of, require, require_dims, require_dtype
from fbgemm_gpu.ops._features import feature_bounds, feature_ids, flat_integers, last_occurrences
from fbgemm_gpu.ops._hashes import _shift_right, avalanche_64
from fbgemm_gpu.ops._registry import operator, shape_of, without_gradient
from fbgemm_gpu.ops.rowmap._index import EACH_CALL, EACH_TIME, FREE, NEVER, ROWS, Index
from fbgemm_gpu.ops.tbe._layout import as_layout, features_of
from fbgemm_gpu.ops.tbe._plan import UNPOOLED
from fbgemm_gpu.ops.tbe.lookup import lookup


def check_time(time: int, counts: int) -> None:
    require(NEVER <= counts <= EACH_TIME, "counts must be 0, 1 or 2")
    require(-1 <= time < 2**32, f"time is {time}, outside [-1, 2^32)")
    require(time >= 0 or not counts, "rows are counted only with a time")


def stamped(usage: Tensor, time: int, counts: int) -> Tensor:
    new = usage >> 32 << 32 | time
    if counts != NEVER:
        new.view(torch.float32)[1::2] += (
            1 if counts == EACH_CALL else (new != usage) | (new == time)
        )
    return new


@without_gradient
@operator("_rowmap_find(Tensor(a!)[] map, Tensor ids, int time, int counts) -> (Tensor, Tensor)")
def find(map: list[Tensor], ids: Tensor, time: int, counts: int) -> tuple[Tensor, Tensor]:
    """Each id's int32 slot, or 0, and the positions of those that are 0.

    A `time` from 0 up goes into the low half of the rows' usage. If `counts` is 1, the FP32
    number in the high half rises by 1, however often a row is named. If it is 2, not in a row that
    has that time and a count already.
    """
    check_time(time, counts)
    index = Index(map)
    slots = index.find(index.keys(ids, "ids"))
    if time >= 0:
        found = slots[slots != 0]
        index.headers[found, 1] = stamped(index.headers[found, 1], time, counts)
    return slots.int(), (slots == 0).nonzero()[:, 0]


@shape_of(find)
def _(map: list[Tensor], ids: Tensor, time: int, counts: int) -> tuple[Tensor, Tensor]:
    absent = ids.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
    return ids.new_empty(ids.shape[0], dtype=torch.int32), absent


def _checked_width(index: Index, given: int) -> list[int]:
    sizes = [plane.shape[1] for plane in index.planes]
    require(
        0 <= given <= sum(sizes),
        f"the records have {given} bytes, but the map's have {sum(sizes)}",
    )
    return sizes


def records_in(index: Index, slots: Tensor, record_bytes: int) -> tuple[Tensor, Tensor]:
    _checked_width(index, record_bytes)
    parts = [slots.new_empty(len(slots), 0, dtype=torch.uint8)]
    for plane in index.planes:
        if left := record_bytes - sum(part.shape[1] for part in parts):
            parts.append(plane[:, :left][slots])
    return index.headers[:, 1][slots], torch.cat(parts, 1)


def check_write(index: Index, ids: Tensor, usage: Tensor, records: Tensor) -> list[int]:
    """Returns the bytes of each plane."""
    require_dims(records, "records", 2)
    require_dtype(records, "records", torch.uint8)
    require(len(records) == len(ids), f"there are {len(records)} records for {len(ids)} ids")
    require(len(usage) in (1, len(ids)), f"usage has {len(usage)} entries for {len(ids)} ids")
    require((usage != FREE).all(), "a usage cannot be -2^63")
    if index.tables is not None:
        for stray in ids[index.keys(ids, "ids")[:, 0] < 0][:1].tolist():
            require(False, f"the map can have no table {stray[0]}")
    return _checked_width(index, records.shape[1])


@without_gradient
@operator("_rowmap_read(Tensor[] map, Tensor ids, int record_bytes) -> (Tensor, Tensor)")
def read(map: list[Tensor], ids: Tensor, record_bytes: int) -> tuple[Tensor, Tensor]:
    """Each id's usage and the start of its record: -2^63 and zeros where it has no row."""
    index = Index(map)
    return records_in(index, index.find(index.keys(ids, "ids")), record_bytes)


@shape_of(read)
def _(map: list[Tensor], ids: Tensor, record_bytes: int) -> tuple[Tensor, Tensor]:
    records = ids.new_empty(ids.shape[0], record_bytes, dtype=torch.uint8)
    return ids.new_empty(ids.shape[0], dtype=torch.int64), records


@without_gradient
@operator(
    "_rowmap_write(Tensor(a!)[] map, Tensor ids, Tensor usage, Tensor records, Tensor removed, "
    "bool clears, int spare_slots) -> ()"
)
def write(
    map: list[Tensor],
    ids: Tensor,
    usage: Tensor,
    records: Tensor,
    removed: Tensor,
    clears: bool,
    spare_slots: int,
) -> None:
    """Drops all rows if it `clears`, then those `removed`, and then writes those of `ids`.

    usage: [N] or [1]; records: [N, bytes], which zeros complete. Of equal ids the last counts. The
    tensors grow in place, and leave `spare_slots` past the last slot in use.
    """
    index = Index(map)
    sizes = check_write(index, ids, usage, records)
    ids, removed = index.keys(ids, "ids"), index.keys(removed, "removed")
    rows = len(ids) if clears else int(index.counts[ROWS] + (index.find(ids) == 0).sum())
    index.reserve(rows, spare_slots)
    if clears:
        index.clear()
    index.remove(removed)
    index.add(ids)
    last = last_occurrences(index.find(ids))
    slots = index.find(ids[last])
    index.headers[slots, 1] = usage.expand(len(ids))[last]
    whole = torch.nn.functional.pad(records[last], (0, sum(sizes) - records.shape[1]))
    for plane, part in zip(index.planes, whole.split(sizes, 1) if sizes else (), strict=True):
        plane[slots] = part


@shape_of(write)
def _(*arguments: object) -> None:
    return None


@without_gradient
@operator(
    "_rowmap_lookup(Tensor[] map, Tensor layout, Tensor ids, Tensor offsets, "
    "Tensor? per_sample_weights, int pooling_mode, int width, int output_dtype) -> Tensor"
)
def look_up(
    map: list[Tensor],
    layout: Tensor,
    ids: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooling_mode: int,
    width: int,
    output_dtype: int,
) -> Tensor:
    """As `_tbe_lookup` in the first plane. It sees all of a write on another thread, or none.

    These ids are [N] in a shared map too, as the layout has each feature's table.
    """
    index, ids = Index(map), flat_integers(ids, "ids")
    if index.tables is not None:
        own = feature_ids(feature_bounds(offsets, len(layout), len(ids)), len(ids))
        tables = ids.new_tensor([feature.table for feature in features_of(layout)])
        ids = torch.stack([tables[own], ids], 1)
    rows, slots = index.planes[0], index.find(index.keys(ids, "ids"))
    place = {"offset": 0, "rows": len(rows), "stride": rows.shape[1]}
    layout = as_layout([feature._replace(**place) for feature in features_of(layout)])
    batch = slots, offsets, per_sample_weights, pooling_mode
    return lookup(rows, layout, *batch, 0, slots.new_zeros(1), False, width, output_dtype)


@shape_of(look_up)
def _(
    map: list[Tensor],
    layout: Tensor,
    ids: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    pooling_mode: int,
    width: int,
    output_dtype: int,
) -> Tensor:
    is_pooled = pooling_mode != UNPOOLED
    height = (offsets.shape[0] - 1) // layout.shape[0] if is_pooled else ids.shape[0]
    return ids.new_empty(height, width, dtype=output_dtype_of(output_dtype))


@without_gradient
@operator("_count_sightings(Tensor(a!) sketch, Tensor ids) -> Tensor")
def count_sightings(sketch: Tensor, ids: Tensor) -> Tensor:
    """Counts each id in turn in a count-min sketch, uint8 [lines, 64], and gives its count so far.

    An id has a counter in each quarter of one line. A line that is half taken halves its counts.
    """
    require_dims(ids, "ids", 1)
    require_dtype(sketch, "sketch", torch.uint8)
    hashes, quarters = avalanche_64(ids), torch.arange(4)
    lines = _shift_right(hashes, 32) * len(sketch) >> 32
    places = quarters * 16 + (hashes[:, None] >> 4 * quarters & 15)
    counters, counts = sketch.numpy(), []
    for number, own in zip(lines.tolist(), places.numpy(), strict=True):
        line = counters[number]
        if (line == 0).sum() < 32:
            line //= 2
        counts.append(min(int(line[own].min()) + 1, 255))
        line[own] = line[own].clip(min=counts[-1])
    return sketch.new_tensor(counts)


@shape_of(count_sightings)
def _(sketch: Tensor, ids: Tensor) -> Tensor:
    return sketch.new_empty(ids.shape)

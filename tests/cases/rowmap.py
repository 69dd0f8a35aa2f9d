import torch

from fbgemm_gpu.ops.rowmap.rows import write
from fbgemm_gpu.ops.tbe._layout import Feature, RowFormat, as_layout
from tests.cases import Case, cases

OURS = "FBGEMM has no such operator"
NONE = torch.zeros(0, dtype=torch.int64)


def any_ids(count):
    extremes = torch.tensor([0, -1, 2**63 - 1, -(2**63)])
    return torch.cat([extremes, torch.randint(-(2**63), 2**63 - 1, (count,))])[:count]


# The type of a shared map's tables, and some that it has. The last two have one tag.
SHARED = (torch.int8, [0, 1, 126]), (torch.int16, [32766, 1, 129])


def used_map(count, sizes=(8, 3), spare_slots=0, shared=None):
    """A map that has had rows removed, and the ids that it has held."""
    map = [torch.zeros(4).long(), torch.zeros(1, 16).int(), torch.tensor([[0, -(2**63)]])]
    map += [torch.zeros(1, size, dtype=torch.uint8) for size in sizes]
    ids, records = any_ids(count), torch.randint(60, (count, sum(sizes)), dtype=torch.uint8)
    if shared:
        map.append(torch.zeros(1, 1, dtype=shared[0]))
        ids = torch.cartesian_prod(ids, torch.tensor(shared[1]))[:count].flip(1)
    usage = torch.tensor([7, 7 + (0x3F800000 << 32), 6])[torch.arange(count) % 3]  # counts 0 and 1
    write(map, ids, usage, records, NONE, False, 0)
    write(map, NONE, NONE, records[:0], ids[4::3], False, spare_slots)
    return map, ids


def case(map, *others, terms=0):
    """Only a sound map has one right answer."""

    def is_defined(given, *_):
        return len(given) == len(map) and all(a.equal(b) for a, b in zip(given, map, strict=True))

    return Case(map, *others, terms=terms, peer=OURS, is_defined=is_defined)


def some_of(ids, count):
    others = any_ids(9) if ids.dim() == 1 else torch.stack([torch.arange(9), any_ids(9)], 1)
    return torch.cat([ids, others])[torch.randint(len(ids) + 9, (count,))]


@cases("_rowmap_find")
def _():
    for rows, count in (30, 20), (0, 3), (5, 0), (900, 20_000):
        map, ids = used_map(rows)
        for time, counts in (-1, 0), (2**32 - 1, 0), (7, 1), (7, 2), (8, 2):
            yield case(map, some_of(ids, count), time, counts)
    yield case(map, torch.tensor([0, -1, 5], dtype=torch.int32), 0, 1)
    for shared in SHARED:
        for rows, count in (8, 30), (900, 7000):
            map, ids = used_map(rows, shared=shared)
            strays = torch.tensor([[-1, 0], [127, 0], [256, 0], [2**16, 0], [2**16 + 1, 0]])
            yield case(map, torch.cat([some_of(ids, count), strays]), 7, 1)


@cases("_rowmap_read")
def _():
    for rows, count, size in (30, 20, 11), (0, 3, 0), (5, 0, 8), (900, 7000, 9):
        map, ids = used_map(rows)
        yield case(map, some_of(ids, count), size)
    map, ids = used_map(30, shared=SHARED[0])
    yield case(map, some_of(ids, 20), 11)


@cases("_rowmap_write")
def _():
    # These have room, as PyTorch's checks cannot follow growth. tests/storage compares that.
    for rows, count, size, clears in (40, 6, 11, 0), (40, 9, 5, 1), (9, 0, 0, 0), (900, 200, 8, 0):
        map, ids = used_map(rows, spare_slots=3)
        records = torch.randint(256, (count, size), dtype=torch.uint8)
        usage = torch.randint(2**62, (1 if clears else count,))
        yield case(map, some_of(ids, count), usage, records, some_of(ids, 7), bool(clears), 2)
    for shared in SHARED:
        map, ids = used_map(40, spare_slots=3, shared=shared)
        records = torch.randint(256, (6, 11), dtype=torch.uint8)
        yield case(map, some_of(ids, 6), torch.arange(6), records, some_of(ids, 7), False, 2)


@cases("_rowmap_lookup")
def _():
    map, ids = used_map(50, (16,))
    features = [Feature(0, 0, 0, 4, 16, RowFormat.FP32), Feature(1, 0, 0, 4, 8, RowFormat.FP16)]
    layout, offsets = as_layout(features), torch.tensor([0, 3, 3, 8, 12])
    yield case(map, layout, some_of(ids, 12), offsets, None, 0, 8, 0, terms=5)
    yield case(map, layout, some_of(ids, 12), offsets, torch.rand(12), 1, 8, 1, terms=5)
    yield case(map, layout, some_of(ids, 12), offsets, None, 2, 4, 0)
    yield case(map, layout, NONE, offsets * 0, None, 0, 8, 5)
    for shared, count in zip(SHARED, (12, 6000), strict=True):
        map, ids = used_map(50, (16,), shared=shared)
        tables = zip(features, shared[1][1:], strict=True)
        layout = as_layout([feature._replace(table=table) for feature, table in tables])
        batch = some_of(ids, count)[:, 1].clone(), offsets * (count // 12), None
        yield case(map, layout, *batch, 0, 8, 0, terms=count)
        yield case(map, layout, batch[0].int(), *batch[1:], 2, 4, 0)


@cases("_rowmap_top_k")
def _():
    """Whole numbers keep the scores exact, and make them tie."""
    layout = as_layout([Feature(0, 0, 0, 4, 16, RowFormat.FP32)])
    for rows, count, k in (30, 2, 5), (30, 6, 40), (0, 1, 2), (3000, 5, 3):
        map, ids = used_map(rows, (16,), spare_slots=2)
        map[3][1:] = torch.randint(-1, 2, (len(map[3]) - 1, 4)).float().view(torch.uint8)
        excluded = some_of(ids, 7 * count), torch.arange(count + 1) * 7
        queries = torch.randint(-2, 3, (count, 4)).float()

        def is_defined(_, given, own, *rest, map=map):
            return case(map).is_defined(given) and own.tolist() == layout.tolist()

        yield Case(queries, map, layout, k, *excluded, peer=OURS, is_defined=is_defined)


@cases("_count_sightings")
def _():
    for lines, ids, count in (4, 9, 40), (1, 50, 300), (2, 1, 300), (1, 1, 0):
        sighted = any_ids(ids)[torch.randint(ids, (count,))]
        yield Case(torch.zeros(lines, 64, dtype=torch.uint8), sighted, peer=OURS)

"""The native row map against its plain twin and a dict, as it grows and shrinks."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fbgemm_gpu._storage.rowmap import FREE, RowMap, empty_map
from fbgemm_gpu.ops._registry import OPERATORS
from tests.storage.support import assert_equal

IDS = torch.cat([torch.tensor([-(2**63), 2**63 - 1]), torch.arange(-60, 60) << 40])
CHANGES = st.tuples(st.integers(0, 150), st.integers(0, 90), st.integers(0, 9), st.integers(0, 5))


def listed(ids):
    return [tuple(id) if ids.dim() == 2 else id for id in ids.tolist()]


@given(st.lists(CHANGES, max_size=8), st.sampled_from([0, 127, 130]))
def test_any_changes(changes, tables):
    map, model = RowMap(empty_map([3, 2], tables)), {}
    known = torch.cartesian_prod(torch.tensor([0, 1, tables - 1]), IDS[:50]) if tables else IDS
    twin = copy.deepcopy(map.tensors)
    for written, removed, kind, size in changes:
        ids, removed = (known[torch.randint(len(known), (count,))] for count in (written, removed))
        usage, records = torch.randint(99, (written,)), torch.randint(256, (written, size)).byte()
        change = ids, usage, records, removed, kind == 0, kind
        map.write(*change)
        OPERATORS["_rowmap_write"].plain(twin, *change)
        assert_equal(map.tensors, twin)

        gone = set(listed(removed))
        model = {id: row for id, row in model.items() if kind and id not in gone}
        for id, *row in zip(listed(ids), usage.tolist(), records.tolist(), strict=True):
            model[id] = row[0], row[1] + [0] * (5 - size)
        expected = [model.get(id, (FREE, [0] * 5)) for id in listed(known)]
        assert list(zip(*(part.tolist() for part in map.read(known, 5)), strict=True)) == expected
        assert len(map) == len(model) and sorted(listed(map.listed()[0])) == sorted(model)


def test_a_table_that_the_map_cannot_have_is_refused():
    map = RowMap(empty_map([1], 2))
    for table in -1, 127, 256:
        with pytest.raises(RuntimeError, match=f"can have no table {table}"):
            map.write(torch.tensor([[0, 1], [table, 1]]))
    assert not len(map)
    with pytest.raises(RuntimeError, match="at most 32767"):
        empty_map([], 2**15)


def test_rows_survive_moves_that_hand_pages_back():
    map, records = RowMap(empty_map([200])), torch.randint(256, (60_000, 200)).byte()
    for ids in torch.arange(len(records)).split(7000):
        map.write(ids, 0, records[ids])
    assert_equal(map.read(torch.arange(len(records)), 200)[1], records)
    assert not map.planes[0][map.end :].any()


def test_a_write_that_cannot_grow_changes_nothing():
    map = RowMap(empty_map([1, 2**26]))
    map.write(IDS[:1], 5, torch.ones(1, 1).byte())
    with pytest.raises(RuntimeError, match="out of memory"):
        map.write(IDS[1:3], removed=IDS[:1], spare_slots=2**22)
    assert [part.tolist() for part in map.read(IDS[:2], 1)] == [[5, FREE], [[1], [0]]]

import torch

from tests.cases import Case, cases

NO_KERNEL = "its CPU kernel does nothing"
FIRSTS, FEATURE_OF = torch.tensor([0, -1, 30, 50]), torch.tensor([0] * 30 + [2] * 20).int()
COLUMNS = torch.tensor([0, 8, 12, 16]).int()


def warm(sets, ways, rows=50):
    """The state and stamps of a cache that has seen three batches."""
    state, stamps = torch.full((sets, ways), -1), torch.zeros(sets, ways, dtype=torch.int64)
    for now in (1, 2, 3):
        ids = torch.randint(rows, (sets * ways // 3 + 1,))
        torch.ops.fbgemm._cache_admit(ids, rows, state, stamps, False, now, now, None)
    return state, stamps


def some_ids(count=40, rows=50):
    return torch.randint(-1, rows + 1, (count,))


def stats():
    return torch.ones(6, dtype=torch.int32)


@cases("_cache_find")
def _():
    for sets, ways, count in (
        (3, 4, 40),
        (1, 1, 5),
        (2, 32, 0),
        (70, 32, 9000),
        (5, 64, 600),
        (9, 12, 70_000),
    ):
        rows = sets * ways * 2
        yield Case(some_ids(count, rows), rows, warm(sets, ways, rows)[0])


@cases("_cache_admit")
def _():
    for sets, ways, count in (
        (3, 4, 40),
        (1, 1, 5),
        (2, 32, 0),
        (4, 5, 30),
        (70, 32, 5000),
        (9, 32, 90),
    ):
        rows = sets * ways * 3
        state, stamps = warm(sets, ways, rows)
        ids, locks = some_ids(count, rows), torch.randint(2, state.shape).int()
        yield Case(ids, rows, state, stamps, False, 4, 3, locks)
        yield Case(ids, rows, state, torch.randint(3, (rows + 1,)), True, 0, 0, None)
        yield Case(ids, rows, state, stamps, False, 4, 4, None)


@cases("_stacked_ids")
def _():
    features = torch.tensor([[2, 0, 9], [0, 9, 4], [1, -1, 9], [2, 2**40, 9]])
    for size, highest, dtype in (
        (20, 9, torch.int32),
        (20, 12, torch.int64),
        (20000, 9, torch.int64),
    ):
        offsets = torch.randint(size, (6,)).sort().values
        indices = torch.randint(highest, (size,), dtype=dtype)
        yield Case(features, indices, offsets, 77)
        yield Case(features, indices, offsets.flip(0), 77)
        yield Case(features, indices, torch.cat([offsets[:-1], torch.tensor([size])]).to(dtype), 77)


@cases("_stacked_keys")
def _():
    for size, dtype in (20, torch.int32), (20000, torch.int64):
        indices = torch.randint(-1, 10, (size,), dtype=dtype)
        offsets = torch.cat([torch.randint(size, (5,)).sort().values, torch.tensor([size])])
        for rows in 9, -1:
            features = torch.tensor([[2, 0, rows, 0], [0, 9, 4, 1], [3, 2**63 - 5, rows, 2]])
            yield Case(features, indices, offsets)
        yield Case(features, indices, offsets.flip(0))
        yield Case(features, indices, offsets // 2)


def _targets_are_apart(target, source, spans):
    starts, _, sizes = spans[spans[:, 0].argsort()].unbind(1)
    return bool((starts.diff() >= sizes[:-1]).all())


@cases("_cache_copy")
def _():
    for count, width, dtype in (
        (5, 7, torch.half),
        (0, 2, torch.uint8),
        (40, 70, torch.float32),
        (900, 64, torch.float32),
    ):
        target, source = (torch.rand(2, count + 3, width) * 99).to(dtype)
        starts, sizes = (
            torch.randint(source.numel() - width, (count,)),
            torch.randint(width + 1, (count,)),
        )
        sizes[:1] = width
        spans = torch.stack([torch.randperm(count) * width, starts, sizes], 1)
        yield Case(target.clone(), source.flatten().clone(), spans, is_defined=_targets_are_apart)


@cases("_draw_rows")
def _():
    for count, dim in (3, 5), (0, 2), (900, 64):
        yield Case(torch.randint(2**62, (count,)), 7, dim)


@cases("lxu_cache_slot")
def _():
    yield Case(2**40, 17)


@cases("lxu_cache_lookup")
def _():
    state, output = warm(3, 4)[0], torch.zeros(40).int()
    yield Case(some_ids().int(), state, peer=NO_KERNEL)
    yield Case(some_ids(), state, 50, True, stats(), torch.tensor([9]), output, peer=NO_KERNEL)


@cases("direct_mapped_lxu_cache_lookup")
def _():
    yield Case(some_ids(), warm(9, 1)[0], 50, True, stats(), peer=NO_KERNEL)


@cases("lxu_cache_locking_counter_decrement")
def _():
    yield Case(torch.ones(3, 4).int(), torch.randint(-1, 12, (20,)).int())


@cases("lxu_cache_locations_update")
def _():
    old, new = torch.randint(-1, 2, (2, 20)).int()
    yield Case(old.clone(), new.clone())
    yield Case(old.clone(), new.clone(), torch.tensor([5]))


@cases("linearize_cache_indices")
def _():
    indices, offsets = torch.randint(-1, 20, (9,)), torch.tensor([0, 1, 3, 3, 4, 8, 9])
    yield Case(FIRSTS, indices.int(), offsets, peer=NO_KERNEL)
    yield Case(FIRSTS, indices[2:7], offsets, torch.tensor([0, 1, 5, 6]), 4, 2, peer=NO_KERNEL)


@cases("linearize_cache_indices_from_row_idx")
def _():
    yield Case(FIRSTS, torch.randint(3, (9,)).int(), torch.randint(-1, 20, (9,)), peer=NO_KERNEL)


def float_tables():
    state, stamps = warm(3, 4)
    tables = torch.randn(320).half(), FIRSTS, 50, FEATURE_OF, torch.tensor([0, 0, 240]), COLUMNS
    return (*tables, some_ids(), state, torch.randn(12, 8)), stamps


def byte_tables(ways):
    state, stamps = warm(3, ways)
    weights, lines = (torch.randint(256, shape).byte() for shape in ((800,), (3 * ways, 16)))
    types = torch.tensor([2, 0, 1]).byte()
    tables = weights, FIRSTS, 50, FEATURE_OF, torch.tensor([0, 0, 480]), types, COLUMNS
    return (*tables, some_ids(), state, lines), stamps


@cases("lru_cache_populate")
def _():
    tables, stamps = float_tables()
    yield Case(*tables, 4, stamps, False)
    yield Case(*tables, 4, stamps, False, True, stats(), True, torch.randint(2, (3, 4)).int())


@cases("lfu_cache_populate")
def _():
    yield Case(*float_tables()[0], torch.randint(3, (51,)), False)


@cases("lxu_cache_flush")
def _():
    weights, firsts, _, *tables, _, state, lines = float_tables()[0]
    yield Case(weights, firsts, *tables, 16, state, lines, False)


@cases("lru_cache_populate_byte")
def _():
    tables, stamps = byte_tables(4)
    yield Case(*tables, 4, stamps, peer=NO_KERNEL)
    yield Case(*tables, 4, stamps, 4, True, stats(), peer=NO_KERNEL)


@cases("direct_mapped_lru_cache_populate_byte")
def _():
    tables, stamps = byte_tables(1)
    yield Case(*tables, 4, stamps, stamps * 0, 16, True, stats(), peer=NO_KERNEL)


@cases("lfu_cache_populate_byte")
def _():
    yield Case(*byte_tables(4)[0], torch.randint(3, (51,)), peer=NO_KERNEL)


@cases("_masked_index_copy")
def _():
    for case in masked_copies():
        yield from (Case(*case.args[:4], is_put) for is_put in (False, True))


@cases("masked_index_put", "masked_index_select")
def masked_copies():
    yield Case(torch.randn(6, 3), torch.randint(-1, 6, (6,)), torch.randn(6, 3), torch.tensor([5]))


@cases("new_managed_tensor", "new_vanilla_managed_tensor", "new_host_mapped_tensor")
def _():
    yield Case(torch.ones(1).half(), [0, 3])


@cases("uvm_to_cpu", "uvm_to_cpu_clone")
def _():
    yield Case(torch.randn(2, 3), peer="it takes only memory that a GPU shares")


@cases("uvm_to_device")
def _():
    yield Case(torch.randn(2, 3), torch.zeros(1), peer="it takes only memory that a GPU shares")


@cases("uvm_to_device_d")
def _():
    yield Case(torch.randn(2, 3), torch.device("cpu"), peer="as uvm_to_device")


@cases("cuda_mem_advise")
def _():
    yield Case(torch.randn(2, 3), 3, peer="as uvm_to_device")


@cases("cuda_mem_prefetch_async")
def _():
    yield Case(torch.randn(2, 3), None, peer="as uvm_to_device")


@cases("uvm_mem_advice_dont_fork")
def _():
    yield Case(torch.randn(2, 3), peer="as uvm_to_device")


@cases("int_nbit_split_embedding_uvm_caching_codegen_lookup_function")
def _():
    weights, two = torch.randn(40).view(torch.uint8), torch.tensor([0, 0])
    batch = torch.tensor([0, 4, 2, 1]), torch.tensor([0, 1, 2, 2, 4]), 0, None, 0
    for placements, uvm in (
        ([3, 3], weights[:0]),
        ([1, 2], weights.clone()),
        ([0, 2], weights.clone()),
    ):
        tables = weights, uvm, torch.tensor(placements).int(), two, two.byte(), COLUMNS[:3] // 2
        yield Case(*tables, 6, 0, 0, 0, 0, 4, *batch, peer="its CPU kernel has no unified memory")

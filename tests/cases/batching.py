"""Reordering requests, packing segments and combining tables' inputs."""

import torch

from tests.cases import Case, cases
from tests.cases.sparse import INDEX_DTYPES, NO_FP64, lengths_of, offsets_of, trainable, values_for


def requests(candidates, features, longest, broadcast=False, columns=None):
    """Returns batch_offsets, each request's [T, candidates or 1] lengths, and the new lengths."""
    lengths = [lengths_of(features, 1 if broadcast else n, longest=longest) for n in candidates]
    reordered = torch.cat(
        [own.expand(-1, n) for own, n in zip(lengths, candidates, strict=True)], 1
    )
    padded = torch.nn.functional.pad(reordered, (0, (columns or sum(candidates)) - sum(candidates)))
    return offsets_of(torch.tensor(candidates, dtype=torch.int32)), lengths, padded


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


LAYOUTS = [([2, 0, 3], 4, 5), ([1], 1, 1), ([3, 3], 2, 0), ([70, 1, 200, 33], 30, 9)]


@cases("reorder_batched_ad_lengths")
def _():
    for layout in LAYOUTS:
        for broadcast, dtype in [(False, torch.int32), (True, torch.int32), (True, torch.int64)]:
            firsts, lengths, _ = requests(*layout, broadcast)
            yield Case(flat(lengths).to(dtype), firsts, sum(layout[0]), broadcast)
        yield Case(flat(requests(*layout)[1]).float(), firsts, sum(layout[0]), False, 400)
    yield Case(flat(lengths), firsts, 304, True, 400, peer="it cannot pad a broadcast")
    yield Case(lengths_of(0), torch.tensor([0, 0]), 0, peer="it divides by zero")


@cases("reorder_batched_ad_indices")
def _():
    for layout in LAYOUTS:
        for broadcast, dtype in [(False, torch.int64), (True, torch.int32), (True, torch.float32)]:
            firsts, lengths, reordered = requests(*layout, broadcast)
            before, after = offsets_of(flat(lengths)), offsets_of(reordered)
            args = (
                before,
                values_for(flat(lengths), dtype),
                after,
                firsts,
                sum(layout[0]),
                broadcast,
            )
            yield Case(*args, int(after[-1]))
    yield Case(*args, peer="it needs the size after broadcasting")


@cases("cat_reorder_batched_ad_indices")
def _():
    for layout in LAYOUTS:
        for broadcast, columns in [(False, 0), (True, 0), (False, 310), (True, 310)]:
            firsts, lengths, reordered = requests(*layout, broadcast, columns)
            before, after = offsets_of(flat(lengths)), offsets_of(reordered)
            values, size = [values_for(own) for own in lengths], int(after[-1])
            yield Case(
                before, values, after, firsts, sum(layout[0]), broadcast, size, False, columns
            )


@cases("reorder_batched_sequence_embeddings")
def _():
    for i, layout in enumerate(LAYOUTS):
        firsts, lengths, reordered = requests(*layout)
        before, after = offsets_of(flat(lengths)), offsets_of(reordered)
        rows = torch.randn(before[-1], 5) if i else trainable(before[-1], 2)
        yield Case(before, rows, after, firsts, sum(layout[0]), peer=i > 0 or NO_FP64)


def packings():
    lengths = torch.tensor([2, 0, 5, 3])
    yield trainable(11, 2), lengths, 3
    yield torch.randn(0, 4), lengths[:0], 3
    yield torch.randn(0, 4), lengths * 0, 3
    for index in INDEX_DTYPES:
        for dtype, row in [(torch.float32, ()), (torch.float16, (3,)), (torch.bfloat16, (2, 5))]:
            lengths = lengths_of(7, longest=9, dtype=index)
            yield values_for(lengths, dtype, *row), lengths, 6
    lengths = lengths_of(300, longest=40)
    yield values_for(lengths, torch.float32, 16), lengths, 32
    lengths = lengths_of(3000, longest=9)
    yield values_for(lengths, torch.float32, 3), lengths, 7


@cases("pack_segments")
def _():
    yield from (Case(*args, peer=i > 0 or NO_FP64) for i, args in enumerate(packings()))
    yield Case(torch.arange(4), torch.tensor([1, 3]), 0, peer="it refuses int64, and no width")


@cases("pack_segments_v2")
def _():
    for i, args in enumerate(packings()):
        yield Case(*args, i % 3 != 0, i % 2 == 0, peer=i > 0 or NO_FP64)


@cases("pack_segments_backward")
def _():
    for values, lengths, width in packings():
        data = torch.randn(len(lengths), width, *values.shape[1:]).to(values.dtype)
        data.requires_grad_(values.requires_grad)
        yield Case(data, lengths, len(values), width, peer="rows that were cut are stray memory")
        kept = lengths.clamp(max=width)
        yield Case(data, kept, int(kept.sum()), width, peer=not data.requires_grad or NO_FP64)


def tables():
    """Yields lists of indices, lengths and weights. Some tables have indices to spare."""
    for batches, longest in [([3, 1, 4], 5), ([2], 0), ([5, 5], 3), ([900, 1000, 20, 700], 30)]:
        for weighted in (True, False):
            dtypes = [INDEX_DTYPES[t % 2] for t in range(len(batches))]
            lengths = [
                lengths_of(n, longest=longest, dtype=d)
                for n, d in zip(batches, dtypes, strict=True)
            ]
            indices = [
                values_for(own.sum() + t % 3, dtypes[t - 1]) - 9 for t, own in enumerate(lengths)
            ]
            weights = [
                torch.randn(len(own) * (weighted and t != 1)) for t, own in enumerate(indices)
            ]
            yield indices, lengths, weights


def tables_with_offsets():
    for indices, lengths, weights in tables():
        for last in (
            torch.arange(len(indices)) % 2 == 1,
            torch.ones(len(indices), dtype=torch.bool),
        ):
            offsets = [
                offsets_of(own)[: len(own) + int(flag)]
                for own, flag in zip(lengths, last, strict=True)
            ]
            yield indices, offsets, weights, last
    none, one = torch.arange(0), torch.arange(1)
    yield [one, none, none], [one, none, one], [torch.zeros(0)] * 3, torch.arange(3) == 2


@cases("tbe_input_combine")
def _():
    for indices, offsets, weights, last in tables_with_offsets():
        unused = last.all() and any(
            len(i) and not o[-1] for i, o in zip(indices, offsets, strict=True)
        )
        peer = not unused or "it misplaces the indices of a table whose bags are all empty"
        yield Case(indices, offsets, weights, last, peer=peer)


@cases("padding_fused_tbe_input_combine")
def _():
    return (Case(*args, max(map(len, args[1]))) for args in tables_with_offsets())


@cases("tbe_input_combine_with_length")
def _():
    return (Case(*args) for args in tables())


@cases("padding_fused_tbe_input_combine_with_length")
def _():
    return (Case(*args, max(map(len, args[1])) + i % 2) for i, args in enumerate(tables()))

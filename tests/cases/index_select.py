from itertools import product

import torch

from tests.cases import Case, cases

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
WIDTHS = (0, 1, 3, 4, 7, 16, 17, 33, 100)


def values(*shape, dtype=torch.float32):
    return (torch.randn(shape) * 20).to(dtype).requires_grad_(dtype == torch.float64)


def pairs(dtypes, widths=WIDTHS, count=None):
    """Matrices, and indices into them."""
    inputs, indices = [], []
    for i, (dtype, width) in enumerate(product(dtypes, widths)):
        rows, size = int(torch.randint(1, 9, ())), count or int(torch.randint(12, ()))
        inputs.append(values(rows, width, dtype=dtype))
        indices.append(torch.randint(rows, (size,), dtype=(torch.int64, torch.int32)[i % 2]))
    return inputs, indices


@cases("index_select_dim0")
def _():
    yield Case(values(5, 2, 3, dtype=torch.float64), torch.randint(5, (9,)))
    yield Case(values(5), torch.tensor([2, 1, 3]), 1, 3, True)
    yield Case(values(0, 4), torch.empty(0, dtype=torch.int64))
    yield Case(values(900, 40), torch.randint(900, (3000,)))
    yield Case(values(5, 513), torch.randint(5, (7,)))
    for matrix, indices in zip(*pairs([torch.uint8, torch.float16]), strict=True):
        yield Case(matrix, indices)


@cases("group_index_select_dim0")
def _():
    yield Case(*pairs([torch.float64, torch.int64], (2, 5), 6))
    yield Case([values(4, 2, 3), values(6)], [torch.tensor([3, 3]), torch.tensor([0])])
    yield Case(*pairs([torch.uint8, torch.float32]))
    yield Case(*pairs([torch.float32], count=700))


@cases("_group_index_add_dim0")
def _():
    for inputs, indices in [
        pairs([torch.float64], (2, 5), 6),
        pairs(FLOATS),
        pairs([torch.float32], count=700),
        pairs([torch.float16], (40,), 3000),
    ]:
        grads = [
            values(len(i), x.shape[1], dtype=x.dtype) for x, i in zip(inputs, indices, strict=True)
        ]
        yield Case(grads, indices, [len(x) for x in inputs], peer="private")


def batches():
    for dtype, widths, count in [
        (torch.float64, (2, 5), 6),
        (torch.float16, WIDTHS[1:], 5),
        (torch.float32, WIDTHS[1:], 700),
    ]:
        for permute in (True, False):
            inputs, indices = pairs([dtype], widths, count)
            if not permute:
                indices[0] = indices[0][:2]
            sizes = list(map(len, indices)), list(map(len, inputs)), list(widths)
            flat = torch.cat([x.detach().flatten() for x in inputs])
            yield flat.requires_grad_(dtype == torch.float64), torch.cat(indices), sizes, permute


@cases("batch_index_select_dim0")
def _():
    for inputs, indices, sizes, permute in batches():
        yield Case(inputs, indices, *sizes, permute)
    none = torch.empty(0, dtype=torch.int64)
    yield Case(values(0), none, [], [], [], True)
    for permute in (True, False):
        yield Case(values(6), none, [0, 0], [3, 0], [2, 4], permute, peer="it refuses empty inputs")


@cases("batch_index_select_dim0_tensor")
def _():
    for inputs, indices, sizes, permute in batches():
        yield Case(inputs, indices, *map(torch.tensor, sizes), permute)


@cases("_batch_index_add_dim0")
def _():
    for inputs, indices, sizes, permute in batches():
        size = sum(count * width for count, _, width in zip(*sizes, strict=True))
        yield Case(values(size, dtype=inputs.dtype), indices, *sizes, permute, peer="private")
    none = torch.empty(0, dtype=torch.int64)
    yield Case(values(0), none, [0, 0], [3, 0], [2, 4], True, peer="private")

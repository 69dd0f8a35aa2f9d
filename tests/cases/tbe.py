from functools import partial
from itertools import accumulate, product

import torch

from fbgemm_gpu.ops.tbe._layout import CODE_BITS, DTYPES, Feature, RowFormat, as_layout, row_bytes
from fbgemm_gpu.ops.tbe._optimizers import Rule, Settings
from tests.cases import Case, cases

SUM, MEAN, NONE = range(3)
FATAL, WARNING, IGNORE, UNCHECKED = range(4)
FP32, FP16, INT8, INT4, INT2, BF16, FP8 = range(7)


def random_rows(feature):
    """The bytes of a table whose values are about 1 at most."""
    rows = torch.randint(256, (feature.rows, feature.stride), dtype=torch.uint8)
    size, extra = feature.row_bytes, feature.scale_bias_bytes
    if feature.format in DTYPES:
        values = (torch.rand(feature.rows, feature.dim) * 2 - 1).to(DTYPES[feature.format])
        rows[:, :size] = values.view(torch.uint8)
    elif feature.format in CODE_BITS:
        pairs = torch.rand(feature.rows, 2) * torch.tensor([2.0 ** -CODE_BITS[feature.format], -1])
        start = size - extra if feature.scale_bias_last else 0
        rows[:, start : start + extra] = (pairs.half() if extra == 4 else pairs).view(torch.uint8)
    return rows.flatten()


def tables(shapes, table_of=None, padding=0, **parameters):
    """Weights, as bytes, and their layout, from each table's rows, dimension and format."""
    features, offset = [], 0
    for table, (rows, dim, format) in enumerate(shapes):
        stride = row_bytes(format, dim, parameters.get("scale_bias_bytes", 4)) + padding
        fields = {"exponent_bias": 15, **parameters}
        features.append(Feature(table, offset, rows, dim, stride, format, **fields))
        offset += rows * stride
    weights = torch.cat([random_rows(feature) for feature in features])
    return weights, as_layout([features[t] for t in table_of or range(len(shapes))])


def bags(layout, sizes, longest, dtype=torch.int64):
    """Indices and offsets for `sizes` bags of each feature: one number, or one for each."""
    sizes = [sizes] * len(layout) if isinstance(sizes, int) else sizes
    lengths = [torch.randint(longest + 1, (size,)) for size in sizes]
    heights = layout[:, 2].tolist()
    indices = [torch.randint(h, (int(n.sum()),)) for h, n in zip(heights, lengths, strict=True)]
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), *lengths]).cumsum(0)
    return torch.cat(indices).to(dtype), offsets.to(dtype)


def ragged_blocks(layout, sizes):
    """Blocks in reverse order in the output, with a gap after each, and the output's size."""
    dims = layout[:, 3].tolist()
    *starts, total = accumulate((n * d + 3 for n, d in zip(sizes, dims, strict=True)), initial=0)
    spans = zip(sizes, starts, dims, strict=True)
    return torch.tensor(
        [(i, n, total - at - n * d, d) for i, (n, at, d) in enumerate(spans)]
    ), total


def counter():
    return torch.zeros(1, dtype=torch.int64)


@cases("_tbe_lookup")
def _():
    def case(weights, layout, batch, pooling=SUM, weighted=False, mode=FATAL, output=FP32):
        factors = torch.rand(len(batch[0])) if weighted else None
        width = int(layout[0, 3] if pooling == NONE else layout[:, 3].sum())
        if output in CODE_BITS:
            width = row_bytes(output, width, 4)
        arguments = weights, layout, *batch, factors, pooling, mode, counter(), True, width, output
        return Case(*arguments, terms=16 if output == FP32 else 1)

    mixed = tables([(9, dim, format) for format in RowFormat for dim in (5, 32)], padding=1)
    yield case(*mixed, bags(mixed[1], 3, 4), MEAN, weighted=True)
    yield case(*mixed, bags(mixed[1], 0, 4))
    for format, dim in product(RowFormat, (1, 147)):
        table = tables([(7, dim, format), (3, dim, format)], [1, 0, 1])
        yield case(*table, bags(table[1], 4, 3, torch.int32), NONE if dim == 1 else SUM)
    for output in (FP16, BF16):
        yield case(*mixed, bags(mixed[1], 2, 1), output=output)
    for extra, last in ((4, 1), (8, 0), (8, 1)):
        shapes = [(5, 21, format) for format in CODE_BITS]
        table = tables(shapes, scale_bias_bytes=extra, scale_bias_last=last)
        yield case(*table, bags(table[1], 3, 3))
    for format, output in ((INT8, INT8), (INT4, INT4), (FP16, FP32)):
        table = tables([(6, 16, format)] * 2, padding=4)
        bad = torch.tensor([2, -1, 6, -7, 5, 1, 0]), torch.tensor([1, 3, 2, 9, 6])
        yield case(*table, bad, NONE, mode=IGNORE, output=output)
    yield case(*table, bad, MEAN, mode=IGNORE)
    large = tables([(500, 64, FP32), (40, 24, INT4), (3, 128, FP16)])
    yield case(*large, bags(large[1], 700, 5), weighted=True)


@cases("_tbe_lookup_into")
def _():
    weights, layout = tables([(9, 5, FP32), (20, 40, FP16)], [0, 1, 0])
    for sizes, pooling in (([3, 0, 2], SUM), ([1, 4, 2], MEAN), ([900, 700, 5], SUM)):
        blocks, size = ragged_blocks(layout, sizes)
        batch = bags(layout, sizes, 4)
        arguments = weights, layout, *batch, None, pooling, FATAL, counter(), blocks
        yield Case(*arguments, torch.rand(size), terms=8)


@cases("_tbe_write_rows")
def _():
    weights, layout = tables([(9, 5, INT8), (4, 6, FP16)], padding=2)
    for features, rows in (([0, 1, 0, 0], [8, 3, 2, 8]), ([], [])):
        features, rows = (torch.tensor(x, dtype=torch.int64) for x in (features, rows))
        new_rows = torch.randint(256, (int(layout[features, 4].sum()),), dtype=torch.uint8)
        yield Case(weights, layout, features, rows, new_rows)


@cases("_tbe_quantize_pooled")
def _():
    yield Case(torch.randn(3, 12), [4, 8])
    yield Case(torch.randn(2, 12), [6, 6])


def backward_batches(layout, size=5, longest=4):
    """(indices, offsets, sample weights, pooling, bounds, blocks, gradient) of each kind."""
    dims = layout[:, 3]
    for pooling, weighted in ((SUM, False), (MEAN, True), (MEAN, False)):
        indices, offsets = bags(layout, size, longest, torch.int32 if weighted else torch.int64)
        factors = torch.rand(len(indices)) if weighted else None
        yield indices, offsets, factors, pooling, FATAL, None, torch.randn(size, int(dims.sum()))
    sizes = [size + i for i in range(len(layout))]
    blocks, total = ragged_blocks(layout, sizes)
    yield *bags(layout, sizes, longest), None, SUM, FATAL, blocks, torch.randn(total).bfloat16()
    if len(dims.unique()) == 1:
        indices, offsets = bags(layout, size, longest)
        indices[0], offsets[0] = 10**6, 1
        yield indices, offsets, None, NONE, IGNORE, None, torch.randn(len(indices), int(dims[0]))


# For each rule: whether momentum1, momentum2, prev_iter and row_counter are rowwise, or absent.
STATES = {
    Rule.SGD: "----",
    Rule.ADAGRAD: "e---",
    Rule.ROWWISE_ADAGRAD: "r-r-",
    Rule.COUNTER: "r-rr",
    Rule.COWCLIP: "r-rr",
    Rule.ADAM: "ee-r",
    Rule.PARTIAL_ROWWISE_ADAM: "er--",
    Rule.LAMB: "ee--",
    Rule.PARTIAL_ROWWISE_LAMB: "er--",
    Rule.LARS: "e---",
    Rule.SGD_MOMENTUM: "e---",
    Rule.RMSPROP: "e---",
    Rule.FTRL: "ee--",
    Rule.ROWWISE_RMSPROP_AR: "r-r-",
}


def update_case(shapes, weights, layout, batch, settings, terms=64):
    sizes = {"r": sum(s[0] for s in shapes), "e": sum(s[0] * s[1] for s in shapes)}
    states = [None if k == "-" else torch.rand(sizes[k]) + 0.5 for k in STATES[settings.rule]]
    states[2:] = [None if state is None else (state * 3).round() for state in states[2:]]
    scalars = torch.tensor(0.1), torch.tensor([5, 2]), torch.tensor([7]), torch.tensor([4.0])
    weights = weights.view(DTYPES[shapes[0][2]])
    return Case(weights, layout, *batch, settings.as_tensor(), *scalars, *states, terms=terms)


@cases("_tbe_update")
def _():
    shapes = [(6, 3, FP32), (11, 37, FP32)]
    weights, layout = tables(shapes, [1, 0, 1])
    batches = list(backward_batches(layout))
    for rule, decay in product(Rule, (1, 2)):
        settings = Settings(rule, decay, decay - 1, weight_decay=0.1, max_norm=decay - 1.0)
        settings = settings._replace(counter_halflife=3, weight_norm_coefficient=0.2)
        settings = settings._replace(ar_alpha=0.5, ftrl_beta=0.5, ftrl_l1_reg=0.5, ftrl_l2_reg=0.1)
        if decay == 2:
            settings = settings._replace(
                initial_accumulator_value=1, nesterov=True, ftrl_learning_rate_power=-0.3
            )
        yield update_case(shapes, weights, layout, batches[(rule + decay) % 4], settings)
    settings = Settings(Rule.COUNTER, 3, 2, weight_decay=0.1, counter_halflife=-2)
    yield update_case(shapes, weights, layout, batches[0], settings)
    for format, is_stochastic in product((FP16, BF16), (False, True)):
        shapes = [(8, 20, format)] * 2
        weights, layout = tables(shapes)
        settings = Settings(Rule.SGD, stochastic_rounding=is_stochastic)
        yield update_case(shapes, weights, layout, [*backward_batches(layout)][-1], settings, 1)
    # A step that counts itself, skips a row and leaves a table; and one in a pool of slots.
    shapes = [(6, 3, FP32), (11, 37, FP32)]
    weights, layout = tables(shapes, [1, 0, 1])
    for frozen in None, torch.tensor([True, False]):
        *batch, gradient = next(backward_batches(layout))
        gradient[::2, -1] = 1e30
        case = update_case(shapes, weights, layout, (*batch, gradient), Settings(Rule.ADAM))
        yield Case(*case.args, torch.tensor([3]), torch.tensor([1]), frozen, terms=64)
    shapes = [(8, 20, FP16)]
    weights, layout = tables(shapes, [0, 0])
    layout[1, 0], layout[1, 3] = 1, 6  # its table and dimension
    pooled = torch.tensor([1, 7, 7, 2, 0]), torch.tensor([0, 2, 3, 3, 5]), None, SUM, FATAL, None
    settings = Settings(Rule.ADAGRAD, stochastic_rounding=True)
    case = update_case(shapes, weights, layout, (*pooled, torch.randn(2, 26)), settings, 1)

    def has_no_shared_slot(_, __, indices, offsets, *others):
        return indices.tolist() == pooled[0].tolist() and offsets.tolist() == pooled[1].tolist()

    ids = torch.randint(2**60, (8, 2))
    yield Case(*case.args, None, None, None, ids, terms=1, is_defined=has_no_shared_slot)
    # Hot rows, and a table that threads share.
    shapes = [(2, 4, FP32), (3000, 4, FP32)]
    weights, layout = tables(shapes, [0, 1, 1, 1])
    *batch, gradient = next(backward_batches(layout, 900, 10))
    exact = (gradient * 4).round() / 64
    yield update_case(shapes, weights, layout, (*batch, exact), Settings(Rule.ADAGRAD))
    # Long bags, whose gradients are gathered first unless features share the table.
    shapes = [(90, 5, FP32), (40, 19, FP32), (300, 16, FP32)]
    weights, layout = tables(shapes, [2, 1, 0, 1])
    for *batch, gradient in backward_batches(layout, 40, 24):
        exact = (gradient * 4).round() / 64
        yield update_case(shapes, weights, layout, (*batch, exact), Settings(Rule.SGD))


@cases("_tbe_dense_gradient")
def _():
    layout = tables([(6, 3, FP32), (11, 37, FP32)], [1, 0, 1])[1]
    for batch in backward_batches(layout):
        yield Case(torch.rand(6 * 3 + 11 * 37), layout, *batch, terms=32)


@cases("_tbe_blocks")
def _():
    offsets, sizes = torch.arange(7), [2, 0, 3, 1]
    yield Case(offsets, sizes, [4, 2], None, 16)
    yield Case(offsets, sizes, [4, 2], torch.tensor([[12, 0], [0, 8]]), 20)


@cases("_tbe_only_features")
def _():
    blocks = torch.tensor([[0, 2, 6, 4], [1, 3, 0, 2]])
    yield Case(torch.randn(14), blocks, torch.tensor([1, 0]))


@cases("_tbe_row_gradients")
def _():
    layout = tables([(6, 19, FP32), (50, 19, FP32)], [1, 0, 1])[1]
    for batch in backward_batches(layout):
        yield Case(layout, *batch, 19, terms=32)


@cases("_tbe_sample_weight_gradient")
def _():
    for format in (FP32, FP16, BF16, RowFormat.E4M3FN):
        weights, layout = tables([(6, 3, format), (11, 37, format)], [1, 0, 1])
        for indices, offsets, _, *others in backward_batches(layout):
            # Read in another format, the bytes are numbers of any size, for which `terms` is wrong.
            is_own = partial(lambda dtype, given, *_: given.dtype == dtype, weights.dtype)
            yield Case(weights, layout, indices, offsets, *others, terms=64, is_defined=is_own)


@cases("_tbe_pending_decay")
def _():
    layout = tables([(6, 3, FP32), (11, 4, FP32)], [1, 0, 1])[1]
    for start, size in ((0, 5), (400, 5), (0, 2000)):
        settings = Settings(weight_decay=0.1, lower_bound=0.2, start_iter=start).as_tensor()
        scalars = torch.tensor(0.1), torch.tensor([300])
        previous = torch.randint(300, (17,)).float() * (torch.rand(17) > 0.2)
        yield Case(
            layout, *bags(layout, size, 4), FATAL, None, settings, *scalars, previous, terms=2
        )


@cases("_tbe_average")
def _():
    weights, layout = tables([(6, 4, FP16), (3, 2, FP16)], [1, 0, 1])
    for averages in (None, torch.rand(30)):
        schedule = torch.tensor([2, 4, 1, 0.5, 2], dtype=torch.float64)
        yield Case(weights.view(torch.float16), averages, layout, torch.tensor([4]), schedule)


@cases("_tbe_averaged_rows")
def _():
    weights, layout = tables([(6, 4, FP16), (3, 2, FP16)], [1, 0, 1])
    numbers = torch.tensor([4]), torch.tensor([2, 4, 1, 0.5, 2], dtype=torch.float64), 4
    for averages in (None, torch.rand(30)):
        batch = *bags(layout, 3, 4), FATAL, None
        yield Case(weights.view(torch.float16), averages, layout, *batch, *numbers)


@cases("_tbe_next_step")
def _():
    yield Case(torch.tensor([6]))


@cases("_tbe_refresh_max_counter")
def _():
    yield Case(torch.ones(1), torch.rand(5), torch.tensor([6]), 3)


@cases("bounds_check_indices")
def _():
    rows = torch.tensor([3, 2])
    for dtype, mode in product((torch.int32, torch.int64), (IGNORE, WARNING, UNCHECKED)):
        for offsets in ([0, 1, 3, 4, 5], [1, 3, 2, 7, 4], [-1, 3, 2, 1, 5]):
            indices = torch.tensor([0, 9, -1, -2, 1], dtype=dtype)
            yield Case(rows, indices, torch.tensor(offsets, dtype=dtype), mode, counter() + 7)
    yield Case(rows, torch.tensor([2, -1, 1]), torch.tensor([0, 2, 3]), FATAL, counter())
    varied = torch.ones(3), torch.tensor([0, 2, 3], dtype=torch.int32), 2
    yield Case(
        rows, torch.tensor([2, 2, 2]), torch.tensor([0, 1, 2, 3]), IGNORE, counter(), *varied
    )


@cases("int_nbit_split_embedding_codegen_lookup_function")
def _():
    def case(formats, pooling, weighted=False, output=FP32):
        weights, layout = tables([(8, 16, format) for format in formats], exponent_bias=7)
        placements = torch.full((len(formats),), 3, dtype=torch.int32)
        columns = torch.arange(len(formats) + 1, dtype=torch.int32) * 16
        buffers = (
            weights,
            weights[:0],
            placements,
            layout[:, 1].clone(),
            layout[:, 5].byte(),
            columns,
        )
        widths = [16 * (format in formats) for format in (INT2, INT4, INT8, FP16, FP32)]
        indices, offsets = bags(layout, 3, 4, torch.int32)
        factors = torch.rand(len(indices)) if weighted else None
        batch = indices, offsets, pooling, factors, output
        return Case(*buffers, 16 * len(formats), *widths, *batch, terms=16)

    yield case([INT8, INT4, INT2, FP16, FP32], SUM, weighted=True)
    yield case([INT8, INT4], MEAN, output=FP16)
    yield case([INT4, INT4], NONE)
    yield case([INT8, INT8], NONE, output=INT8)


@cases("reset_weight_momentum")
def _():
    def ints(*values):
        return torch.tensor(values)

    weights = torch.rand(12), torch.rand(20), torch.rand(2, 4), ints(0, 2).int(), ints(0, 0)
    momenta = torch.rand(9), torch.rand(0), ints(0, 0).int(), ints(0, 4)
    pruned = ints(3, 0, 4, 1), ints(0, 1, 4), ints(1, 0), ints(1, 0)
    yield Case(*weights, *momenta, ints(0, 3, 7).int(), *pruned, ints(-1, 0, 5), ints([4, 2]), 5)

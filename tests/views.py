"""The strided forms in which users pass a matrix, and what a call allocates."""

import copy
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.support import strided


def _cut(x, dim):
    return torch.cat([x, x], dim).narrow(dim, x.shape[dim], x.shape[dim])


def _stored_as(x, first, second):
    return x.transpose(first, second).contiguous().transpose(first, second)


VIEWS = {
    "cut": lambda x: _cut(x, -1),
    "shortened": lambda x: _cut(x, min(x.dim() - 1, 1)),  # as x[:, :-1]
    "every other row": lambda x: torch.stack([x, x], 1)[:, 1],
    "transposed": lambda x: _stored_as(x, -1, -min(x.dim(), 2)),
    "transposed batch": lambda x: _stored_as(x, 0, 1),
    "stepped": strided,
    # The gradient of a sum. Bytes may be codes, of which not every mix is valid.
    "expanded": lambda x: x.flatten()[-1].expand(x.shape) if x.is_floating_point() else x,
}


def _is_matrix(x):
    """Those of integers hold ids, lengths or layouts."""
    is_values = isinstance(x, torch.Tensor) and (x.is_floating_point() or x.itemsize == 1)
    return is_values and x.dim() > 1 and x.numel() > max(x.shape)


def _with_views(op, args, view):
    """For each input matrix: its name, the arguments with a view and with a copy, and its bytes."""
    for i, (argument, value) in enumerate(zip(op._schema.arguments, args, strict=False)):
        matrices = [x for x in tree_leaves(value) if _is_matrix(x)]
        is_written = argument.name == "output" or (
            argument.alias_info and argument.alias_info.is_write
        )
        if is_written or not matrices:
            continue
        viewed = tree_map(lambda x: VIEWS[view](x.detach()) if _is_matrix(x) else x, value)
        copied = tree_map(lambda x: x.contiguous() if _is_matrix(x) else x, viewed)
        calls = (
            [*copy.deepcopy(args[:i]), x, *copy.deepcopy(args[i + 1 :])] for x in (viewed, copied)
        )
        yield argument.name, *calls, max(x.nbytes for x in matrices)


def allocations(function, calls):
    """For each list of arguments, the result with those, and the bytes of all tensors made."""
    if not calls:
        return [], []
    results, sizes, number = [], Counter(), -1
    with torch.no_grad(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        for args in calls:
            with torch.profiler.record_function("a call"):
                results.append((function(*args), args))
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        number += event.name() == "a call"
        sizes[number] += max(event.nbytes(), 0)
    return results, [sizes[i] for i in range(len(calls))]


def copied_inputs(op, function, trials):
    """Checks `function`, which runs `op`, on each case and view, against the view's copy.

    Returns "argument view" wherever the view made it allocate as much as the input's size.
    """
    calls, notes = [], []
    for case, view in trials:
        for argument, args, copies, size in _with_views(op, case.args, view):
            calls += [args, copies]
            notes.append((case, f"{argument} {view}", size))
    (results, sizes), copied = allocations(function, calls), set()
    for i, (case, name, size) in enumerate(notes):
        case.assert_same(results[2 * i], results[2 * i + 1])
        if sizes[2 * i] - sizes[2 * i + 1] >= size:
            copied.add(name)
    return copied

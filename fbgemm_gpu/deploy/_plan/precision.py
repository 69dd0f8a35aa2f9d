"""Chooses each layer's precision, from what it does to a plan's outputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from fbgemm_gpu import _native
from fbgemm_gpu.deploy._plan.encode import Choice, Plan
from fbgemm_gpu.deploy._plan.steps import Bags, Form
from fbgemm_gpu.deploy._plan.weights import Layer, Stored, Table

# A spread is not known from fewer items than the first, and a mixture has as many as the second.
_ENOUGH_ITEMS, _MIXED_ITEMS = 64, 256
# Multiplications for an item. Fewer are not worth any of the tolerance.
_HEAVY_WORK = 1 << 14


def error_of(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The worst output's distance from the exact one, over its spread. Each is [items, ...]."""
    worst = 0.0
    for ours, theirs in zip(found, exact, strict=True):
        is_finite = theirs.isfinite()
        ours, theirs = (torch.where(is_finite, own.double(), 0) for own in (ours, theirs))
        spread = (
            (theirs - theirs.mean(0)).norm() if theirs.dim() and len(theirs) > 1 else theirs.norm()
        )
        # FP32 itself cannot tell apart scores that are closer than this.
        error = float((ours - theirs).norm() / max(spread, 1e-4 * theirs.norm(), 1e-30))
        worst = max(worst, error if math.isfinite(error) else math.inf)
    return worst


def mixed_request(
    plan: Plan, tensors: Sequence[Tensor], items: int, is_new: bool
) -> list[Tensor] | None:
    """More items, each with the features of several of a small example's. None for a large one.

    is_new: whether to bring in values that the example lacks, to test what was fitted to it.
    """
    if not 0 < items < _ENOUGH_ITEMS:
        return None
    generator = torch.Generator().manual_seed(int(is_new))
    given = dict(zip(plan.ports, tensors, strict=True))

    def picks(count: int) -> Tensor:
        return torch.randint(items, (count, _MIXED_ITEMS), generator=generator)

    def varied(values: Tensor) -> Tensor:
        """One or two items have too few mixtures. What moves toward zero stays a valid id."""
        factors = torch.rand(values.shape, generator=generator)
        is_varied = items < 3 or (is_new and not values.is_floating_point())
        return (values * factors).to(values.dtype) if is_varied else values

    made, chosen = {}, {bags.bounds: picks(bags.bounds.width) for bags in plan.bags}
    for bags in plan.bags:
        own = slice(bags.first, bags.first + bags.features)
        lengths = _lengths(
            bags, given[bags.bounds].flatten().long(), given[bags.ids].numel(), items
        )
        starts = (lengths.cumsum(0) - lengths).view(-1, items).gather(1, chosen[bags.bounds][own])
        lengths = lengths.view(-1, items).gather(1, chosen[bags.bounds][own]).flatten()
        offsets = lengths.cumsum(0) - lengths
        positions = (starts.flatten() - offsets).repeat_interleave(lengths)
        positions += torch.arange(len(positions))
        made[bags.ids] = varied(given[bags.ids][positions])
        if bags.weights:
            made[bags.weights] = given[bags.weights][positions]
        size = bags.bounds.width * _MIXED_ITEMS + bags.bounds.extra
        bounds = made.setdefault(bags.bounds, torch.full((size,), len(positions)))
        first = bags.first * _MIXED_ITEMS
        bounds[first : first + len(lengths)] = lengths if bags.form == Form.lengths else offsets
    for port in (port for port in plan.ports if port not in made):
        columns = given[port].reshape(port.outer, items, -1)
        rows = picks(columns.shape[2] if port.is_integer or is_new else 1).T
        made[port] = varied(columns.gather(1, rows.expand(port.outer, -1, columns.shape[2])))
    return [made[port] for port in plan.ports]


def _lengths(bags: Bags, bounds: Tensor, ids: int, items: int) -> Tensor:
    own = bounds[bags.first * items : (bags.first + bags.features) * items]
    return own if bags.form == Form.lengths else own.diff(append=torch.tensor([ids]))


def asked_for(name: str, precision: Mapping[str, str]) -> str | None:
    """The key of `precision` that covers this layer most closely."""
    keys = [key for key in precision if not key or f"{name}.".startswith(f"{key}.")]
    return max(keys, key=len, default=None)


def _gains_from_headroom(own: Layer, stored: Stored, total: int) -> bool:
    has_vnni = _native._library.fbgemm_uses_extension(0)
    is_heavy = not own.packed and own.work >= max(_HEAVY_WORK, total / 50)
    is_x86 = _native.instruction_set().startswith("avx")
    return is_x86 and not has_vnni and is_heavy and stored.precision == "int8"


def choose(
    plan: Plan,
    run: Callable[[Choice], list[Tensor]],
    inputs_of: Callable[[Layer, Choice], Tensor],
    precision: Mapping[str, str],
    tolerance: float,
) -> tuple[dict[Layer | Table, Stored], set[Layer | Table], float]:
    """Returns the choice, the layers that it raised for their error, and the error that is left."""
    exact = {own: own.exact() for own in plan.weights}
    keys = {own: asked_for(own.name, precision) for own in plan.weights}
    asked = {own: own.stored(precision[key]) for own, key in keys.items() if key is not None}
    free = {own: own.default() for own in plan.weights if own not in asked}
    # What was asked for is taken as given, and only the others' harm is judged.
    wanted, raised = run(exact | asked), set()

    def error(choice: Choice) -> float:
        return error_of(run({**exact, **asked, **choice}), wanted)

    def worst_first(limit: float) -> Iterator[tuple[Layer | Table, float]]:
        """Yields lossy layers and their harm, for as long as all together exceed `limit`."""
        lossy = [own for own in free if free[own].precision not in (exact[own].precision, "fp32")]
        if error(free) <= limit:
            return
        if error({own: free[own] for own in lossy if isinstance(own, Table)}) < limit / 2:
            lossy = [own for own in lossy if isinstance(own, Layer)]  # spares a run for each table
        harms = {own: error({own: free[own]}) for own in lossy}
        # A layer's harm is weighed against its work, but a cheap one is not raised for nothing.
        least = sum(own.work for own in lossy) / 20
        for own in sorted(harms, key=lambda own: -(min(harms[own], 1e6) ** 2) / (own.work + least)):
            if error(free) <= limit:
                return
            yield own, harms[own]

    inputs, balanced = cache(lambda own: inputs_of(own, exact)), set()
    layers = [own for own in free if isinstance(own, Layer)]
    total = sum(own.work for own in layers)
    heavy = [own for own in layers if _gains_from_headroom(own, free[own], total)]
    # Balancing costs so little that it is worth a wider margin, the more so if that buys speed.
    margin = tolerance / (3 if heavy else 2)
    for own, harm in worst_first(margin):
        if isinstance(own, Layer) and free[own].precision == "int8" and harm > margin / 2:
            fitted = own.fitted(inputs(own), True)
            if error({own: fitted}) < 0.8 * harm:
                free[own] = fitted
                balanced.add(own)
    for higher in ("fp16", "fp32"):
        for own, _ in worst_first(tolerance):
            free[own] = own.stored(higher if own.fits_fp16() else "fp32")
            raised.add(own)
    # What is left of the tolerance buys speed, less a margin for a fit to this very example.
    heavy = [own for own in heavy if own not in raised]
    for headroom in 2, 4:
        for own in sorted(heavy, key=lambda own: -own.work):
            fitted = own.fitted(inputs(own), own in balanced, headroom)
            if error(free | {own: fitted}) <= 0.75 * tolerance:
                free[own] = fitted
            else:
                heavy.remove(own)
    choice = free | asked
    return choice, raised, error_of(run(choice), run(exact) if asked else wanted)

"""Tags that tell, for an index or a bag, its feature and its sample."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fbgemm_gpu.ops._checks import require
from fbgemm_gpu.ops._features import feature_bounds, flat_integers, require_span, table_offsets
from fbgemm_gpu.ops._registry import composite, operator, shape_of
from fbgemm_gpu.ops._segments import (
    check_offsets,
    offsets_of,
    segment_ids,
    segment_ids_and_positions,
)


@composite("get_infos_metadata(Tensor unused, int B, int T) -> (int, int)")
def get_infos_metadata(unused: Tensor, B: int, T: int) -> tuple[int, int]:
    """Splits a 32-bit tag between T features and B samples. Returns the samples' bits and mask.

    >>> ops.get_infos_metadata(torch.empty(0), 512, 26)
    (27, 134217727)
    """
    require(B > 0 and 0 < T < 2**31, f"B and T must be positive and below 2^31, not {B} and {T}")
    bits = 32 - T.bit_length()
    require(2**bits > B, f"B is {B}, but beside {T} features a tag has room for only {2**bits - 1}")
    return bits, 2**bits - 1


def _tags(features: Tensor, samples: Tensor, sample_bits: int) -> Tensor:
    require(0 <= sample_bits <= 32, f"info_B_num_bits is {sample_bits}, outside [0, 33)")
    if len(features):
        t, b = int(features.max()), int(samples.max())
        require(
            b < 2**sample_bits and t < 2 ** (32 - sample_bits),
            f"info_B_num_bits is {sample_bits}, leaving no room for feature {t} and sample {b}",
        )
    return (features << sample_bits | samples).int()


@operator(
    "generate_vbe_metadata(Tensor B_offsets, Tensor B_offsets_rank_per_feature, "
    "Tensor output_offsets_feature_rank, Tensor D_offsets, int D, bool nobag, "
    "SymInt max_B_feature_rank, int info_B_num_bits, SymInt total_B, "
    "Tensor? vbe_output_offsets=None) -> (Tensor, Tensor)"
)
def generate_vbe_metadata(
    B_offsets: Tensor,
    B_offsets_rank_per_feature: Tensor,
    output_offsets_feature_rank: Tensor,
    D_offsets: Tensor,
    D: int,
    nobag: bool,
    max_B_feature_rank: int,
    info_B_num_bits: int,
    total_B: int,
    vbe_output_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each bag of a variable-size batch: where its output row starts, and its tag.

    B_offsets, D_offsets: [T + 1]; B_offsets_rank_per_feature: [T, R + 1];
    output_offsets_feature_rank: [R·T + 1], the start of each (rank, feature) block, for which
    ``vbe_output_offsets`` [R, T] may stand in. With ``nobag``, a positive ``D`` is the width of all
    rows. A caller that wants only the tags may fill D_offsets with -1. Returns int64 and int32
    [total_B]; a tag is ``feature << info_B_num_bits | sample``.

    >>> bags, columns = torch.tensor([[0, 3], [0, 4]])
    >>> ranks, blocks = torch.tensor([[0, 1, 3]]), torch.tensor([0, 4, 12])
    >>> ops.generate_vbe_metadata(bags, ranks, blocks, columns, -1, False, 2, 26, 3)
    (tensor([0, 4, 8]), tensor([0, 1, 2], dtype=torch.int32))
    """
    bounds = table_offsets(B_offsets, "B_offsets", total_B, "total_B")
    require_span(bounds, "B_offsets", total_B)
    name, shape = "B_offsets_rank_per_feature", B_offsets_rank_per_feature.shape
    features = len(bounds) - 1
    require(
        len(shape) == 2 and shape[0] == features and shape[1] > 0,
        f"{name} must have shape [{features}, ranks + 1], not {list(shape)}",
    )
    ranks, rank_bounds = shape[1] - 1, flat_integers(B_offsets_rank_per_feature, name).view(shape)
    sizes = rank_bounds.diff()
    require(
        (rank_bounds >= 0).all()
        and (sizes >= 0).all()
        and not rank_bounds[:, 0].any()
        and torch.equal(rank_bounds[:, -1], bounds.diff()),
        f"each row of {name} must rise from 0 to its feature's batch size",
    )
    starts = flat_integers(output_offsets_feature_rank, "output_offsets_feature_rank")
    widths = flat_integers(D_offsets, "D_offsets").diff()
    if not (D_offsets == -1).all():
        check_offsets(D_offsets, "D_offsets")
    require(
        len(starts) == ranks * features + 1 and D_offsets.numel() == features + 1,
        f"output_offsets_feature_rank and D_offsets must have {ranks * features + 1} and "
        f"{features + 1} elements, not {len(starts)} and {D_offsets.numel()}",
    )
    tags = _tags(*segment_ids_and_positions(bounds.diff()), info_B_num_bits)
    if vbe_output_offsets is not None:
        starts = flat_integers(vbe_output_offsets, "vbe_output_offsets")
        if vbe_output_offsets.shape != (ranks, features):
            require(
                len(starts) == total_B,
                f"vbe_output_offsets must have shape [{ranks}, {features}], or {total_B} elements, "
                f"not {list(vbe_output_offsets.shape)}",
            )
            return starts.clone(), tags
    block, row = segment_ids_and_positions(sizes)
    feature, rank = block // max(ranks, 1), block % max(ranks, 1)
    return starts[rank * features + feature] + row * (
        D if nobag and D > 0 else widths[feature]
    ), tags


@shape_of(generate_vbe_metadata)
def _(B_offsets: Tensor, *arguments: int) -> tuple[Tensor, Tensor]:
    total = arguments[7]
    return B_offsets.new_empty(total, dtype=torch.int64), B_offsets.new_empty(
        total, dtype=torch.int32
    )


@operator(
    "transpose_embedding_input(Tensor hash_size_cumsum, int total_hash_size_bits, Tensor indices, "
    "Tensor offsets, bool nobag=False, Tensor? vbe_b_t_map=None, int info_B_num_bits=26, "
    "int info_B_mask=0, int total_unique_indices=-1, bool is_index_select=False, "
    "Tensor? total_L_offsets=None, int fixed_L_per_warp=0, int num_warps_per_feature=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def transpose_embedding_input(
    hash_size_cumsum: Tensor,
    total_hash_size_bits: int,
    indices: Tensor,
    offsets: Tensor,
    nobag: bool = False,
    vbe_b_t_map: Tensor | None = None,
    info_B_num_bits: int = 26,
    info_B_mask: int = 0,
    total_unique_indices: int = -1,
    is_index_select: bool = False,
    total_L_offsets: Tensor | None = None,
    *hints: int,
) -> tuple[Tensor, ...]:
    """Sorts lookups by the row that they read, so that a backward pass can visit each row once.

    hash_size_cumsum: [T + 1]; indices: [N]; offsets: [T·B + 1]. Index i of feature t has key
    ``hash_size_cumsum[t] + i``. Its tag is the int32 ``t << info_B_num_bits | sample``, or its
    bag's entry of ``vbe_b_t_map``; with ``nobag`` the int64 ``position·T + t``; and with
    ``is_index_select`` the same, counting positions from ``total_L_offsets[t]``.

    Returns the keys; keys and tags, sorted stably by the keys' low ``total_hash_size_bits`` bits;
    the distinct keys and their int32 counts, padded with zeros to ``total_unique_indices`` or N;
    their number (int32 [1]); and the offsets of the counts.

    >>> keys, offsets = torch.tensor([0, 10]), torch.tensor([0, 2, 3])
    >>> ops.transpose_embedding_input(keys, 4, torch.tensor([7, 2, 7]), offsets)[1:3]
    (tensor([2, 7, 7]), tensor([0, 0, 1], dtype=torch.int32))
    """
    bits, values = total_hash_size_bits, flat_integers(indices, "indices")
    require(0 <= bits <= 64, f"total_hash_size_bits is {bits}, outside [0, 65)")
    firsts = flat_integers(hash_size_cumsum, "hash_size_cumsum")
    require(len(firsts) > 0, "hash_size_cumsum must have at least 1 element")
    count, size = len(firsts) - 1, len(values)
    if is_index_select:
        features, places = _selected_places(total_L_offsets, count, size)
        tags = places * count + features
    else:
        features, tags = _bag_tags(offsets, vbe_b_t_map, count, size, info_B_num_bits, nobag)
    wide = firsts[features] + values
    keys = wide.to(indices.dtype)
    require(torch.equal(keys.long(), wide), "the keys do not fit the type of the indices, int32")

    order = (keys & (2**bits - 1) if bits < 8 * keys.itemsize else keys).argsort(stable=True)
    distinct, counts = keys[order].unique_consecutive(return_counts=True)
    room = size if total_unique_indices == -1 else total_unique_indices
    require(
        room >= len(distinct),
        f"total_unique_indices is {room}, but there are {len(distinct)} distinct keys",
    )
    runs, tail = counts.new_tensor([len(distinct)]), (0, room - len(distinct))
    counts = pad(counts, tail)
    sums = counts.int(), runs.int(), offsets_of(counts).int()
    return keys, keys[order], tags[order], pad(distinct, tail), *sums


def _selected_places(bounds: Tensor | None, features: int, size: int) -> tuple[Tensor, Tensor]:
    require(
        bounds is not None and bounds.numel() == features + 1,
        f"is_index_select needs total_L_offsets of {features + 1} elements",
    )
    assert bounds is not None
    bounds = check_offsets(bounds, "total_L_offsets")
    require_span(bounds, "total_L_offsets", size)
    return segment_ids_and_positions(bounds.diff())


def _bag_tags(
    offsets: Tensor, bag_tags: Tensor | None, count: int, size: int, sample_bits: int, nobag: bool
) -> tuple[Tensor, Tensor]:
    """The feature and the tag of each index."""
    bounds = table_offsets(offsets, "offsets", size, "indices")
    require_span(bounds, "offsets", size)
    bags = segment_ids(bounds.diff())
    if bag_tags is None:
        features = segment_ids(feature_bounds(offsets, count, size).diff())
        samples = bags - features * ((len(bounds) - 1) // max(count, 1))
    else:
        given = flat_integers(bag_tags, "vbe_b_t_map") & (2**32 - 1)
        require(
            len(given) == len(bounds) - 1,
            f"vbe_b_t_map has {len(given)} elements, but offsets bounds {len(bounds) - 1} bags",
        )
        features = given[bags] >> sample_bits
        samples = given[bags] - (features << sample_bits)
        require((features < count).all(), f"vbe_b_t_map names a feature beyond the {count} given")
    if nobag:
        return features, torch.arange(size, device=bags.device) * count + features
    return features, _tags(features, samples, sample_bits)


@shape_of(transpose_embedding_input)
def _(
    hash_size_cumsum: Tensor,
    total_hash_size_bits: int,
    indices: Tensor,
    offsets: Tensor,
    nobag: bool = False,
    vbe_b_t_map: Tensor | None = None,
    info_B_num_bits: int = 26,
    info_B_mask: int = 0,
    total_unique_indices: int = -1,
    is_index_select: bool = False,
    *others: object,
) -> tuple[Tensor, ...]:
    size, new = indices.numel(), indices.new_empty
    room = size if total_unique_indices == -1 else total_unique_indices
    tags = new(size, dtype=torch.int64 if nobag or is_index_select else torch.int32)
    sums = (new(length, dtype=torch.int32) for length in (room, 1, room + 1))
    return new(size), new(size), tags, new(room), *sums

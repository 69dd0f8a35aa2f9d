import torch

from fbgemm_gpu.ops._segments import offsets_of
from tests.cases import Case, cases

GPU_ONLY = "it has no CPU kernel"


@cases("get_infos_metadata")
def _():
    for batch, features in [(1, 1), (512, 63), (512, 64), (2**28, 3), (2**20 - 1, 4095)]:
        yield Case(torch.empty(0), batch, features)


@cases("generate_vbe_metadata")
def _():
    for features, ranks, longest in [(3, 2, 4), (1, 1, 9), (4, 3, 1), (40, 4, 200)]:
        sizes = torch.randint(longest + 1, (features, ranks))
        sizes[0, 0] = longest
        widths, total = torch.randint(1, 9, (features,)) * 4, int(sizes.sum())
        layout = (
            offsets_of(sizes.sum(1)).int(),
            torch.stack([offsets_of(row) for row in sizes]).int(),
            offsets_of(sizes.T * widths),
            offsets_of(widths).int(),
        )
        yield Case(*layout, -1, False, longest, 26, total)
        unused = torch.full((features + 1,), -1, dtype=torch.int32)
        yield Case(*layout[:3], unused, -1, False, longest, 26, total)
        yield Case(*layout, -1, False, longest, 26, total, torch.randperm(total))
        yield Case(*layout, 8, True, longest, 26, total, peer="its CPU kernel ignores D")
        blocks = torch.randint(10**6, (ranks, features))
        yield Case(
            *layout, -1, False, longest, 26, total, blocks, peer="its CPU kernel refuses [R, T]"
        )


@cases("transpose_embedding_input")
def _():
    for dtype in (torch.int64, torch.int32):
        for batch in (4, 0):
            offsets = offsets_of(torch.randint(5, (3 * batch,))).to(dtype)
            lookups = (
                torch.tensor([0, 0, 9, 18]),
                5,
                torch.randint(9, (int(offsets[-1]),), dtype=dtype),
            )
            tags = (torch.arange(3)[:, None] << 20 | torch.arange(batch)).flatten().int()
            bounds = offsets[torch.arange(4) * batch].long()
            for options in [
                (),
                (True,),
                (False, tags, 20, 2**20 - 1, 18),
                (True, None, 26, 0, -1, True, bounds, 32, 1),
            ]:
                yield Case(*lookups, offsets, *options, peer=GPU_ONLY)

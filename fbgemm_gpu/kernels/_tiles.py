"""Every block size. They are reasoned from memory latency and registers, not tuned on a GPU."""

from functools import lru_cache
from typing import NamedTuple


class Tile(NamedTuple):
    """The [rows, columns] that one program works on."""

    rows: int
    columns: int
    threads: int
    never_spills: bool = False


class Budget(NamedTuple):
    """A program's threads and values, which a row's width shapes into a `Tile`."""

    threads: int
    values: int
    narrowest: int
    widest: int
    never_spills: bool = False

    @lru_cache(maxsize=4096)  # noqa: B019
    def tile(self, width: int = 1) -> Tile:
        columns = min(max(1 << max(width - 1, 0).bit_length(), self.narrowest), self.widest)
        values = max(self.values, columns)
        threads = min(self.threads * values // self.values, _MOST_THREADS)
        return Tile(values // columns, columns, threads, self.never_spills)


# More would leave a thread under 128 registers.
_MOST_THREADS = 512

# Sixteen values a thread make a 128-bit load of 8-bit rows. Few threads, and so few bags, keep a
# long bag from holding up many short ones.
LOOKUP = Budget(threads=64, values=1024, narrowest=16, widest=1024)
# Rows that each bag has in flight, to hide the latency of memory.
LOOKUP_DEPTH = 2
# An optimizer holds the weights, the gradient and up to two states of a whole row in registers.
UPDATE = Budget(threads=128, values=1024, narrowest=16, widest=8192, never_spills=True)
UPDATE_8BIT = Budget(threads=64, values=1024, narrowest=16, widest=8192, never_spills=True)
# A hot row's gradients are summed in parts of this many, and those sums again. Larger parts would
# lengthen the serial remainder, and smaller ones the scratch memory.
PART = 64
PART_TILE = Tile(rows=PART, columns=32, threads=128)
# Work on single indices, lengths and offsets, and copies of rows.
ELEMENTS = Budget(threads=128, values=1024, narrowest=1, widest=1024)
# The lookups of an update. Each searches the offsets, in 64 bits.
LOCATE_TILE = Tile(rows=1024, columns=1, threads=128, never_spills=True)
# Dividing 64-bit numbers takes many registers, so a thread gets few.
BUCKET_TILE = Tile(rows=256, columns=1, threads=128)
# A tile's probes all wait for the longest, so a thread has one.
PROBE_TILE = Tile(rows=128, columns=1, threads=128)
# IDs, and the slots that each probes at once. New IDs are compared each with each.
WINDOW_TILE = Tile(rows=64, columns=16, threads=256)
# Narrow enough that few features reach a tile, and tall enough to repay the search for them.
MOVE_TILE = Tile(rows=32, columns=64, threads=128)
# A cache's set is searched in one tile. Ranking its ways compares each with each.
MOST_WAYS, WAY_PAIRS = 64, 4096
# Enough to fill any GPU, for work whose amount only the device knows.
MOST_PROGRAMS = 4096
# Rows that are wider than a tile are read twice, the second time from the cache.
QUANTIZE = Budget(threads=128, values=2048, narrowest=4, widest=2048)
# Three steps of both operands fit in 99 KiB of shared memory, and two in AMD's 64 KiB.
GEMM_TILE = Tile(rows=128, columns=128, threads=256)
GEMM_SHORT_TILE = Tile(rows=64, columns=64, threads=128)
GEMM_STEP_BYTES = 128
GEMM_BAND = 8
# Sequences in recommendation are short, and the operands are FP32.
ATTENTION_TILE = Tile(rows=32, columns=32, threads=128)
ATTENTION_WIDEST = 128
# Programs add to different copies of a bias's gradient, so that few wait for one address.
ATTENTION_BIAS_COPIES = 32
# A search keeps each query's results in registers. Its programs fill any GPU a few times over.
SEARCH_TILE = Tile(rows=64, columns=32, threads=128)
SEARCH_QUERIES, SEARCH_MOST_RESULTS, SEARCH_PROGRAMS = 16, 256, 512
# The chosen rows of one query, which is many more than a bag has.
CHOSEN = Budget(threads=128, values=2048, narrowest=16, widest=128)

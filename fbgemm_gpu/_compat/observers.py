"""Tells a training module's stats reporter and input multiplexer of each forward pass."""

from dataclasses import dataclass

from torch import Tensor

from fbgemm_gpu._compat.monitors import TBEStatsReporter
from fbgemm_gpu._compat.multiplexers import TBEInfo, TBEInputInfo, TBEInputMultiplexer
from fbgemm_gpu._core.errors import ensure
from fbgemm_gpu._core.rows import Held
from fbgemm_gpu._core.tables import Tables
from fbgemm_gpu.ops.tbe.blocks import BatchSizes


def table_info(
    tables: Tables,
    names: list[str] | None,
    shards: list[tuple[int, int, int, int]] | None,
    uuid: str,
) -> TBEInfo:
    """`shards` has each full table's rows and dimension, and the shard's first row and column."""
    count = len(tables.rows)
    for name, given in (("table_names", names), ("embedding_shard_info", shards)):
        ensure(
            not given or len(given) == count,
            f"{name} has {len(given or ())} entries, but there are {count} tables",
        )
    shards = shards or [(*shape, 0, 0) for shape in zip(tables.rows, tables.dims, strict=True)]
    heights, dims, first_rows, first_columns = map(list, zip(*shards, strict=True))
    names = names or [f"table-{table}" for table in range(count)]
    return TBEInfo(
        names,
        tables.rows,
        uuid,
        tables.feature_table_map,
        tables.dims,
        heights,
        dims,
        first_rows,
        first_columns,
    )


@dataclass(frozen=True)
class Report:
    """One step's events, under FBGEMM's names."""

    reporter: TBEStatsReporter
    step: int
    table_names: list[str] | None
    uuid: str

    def amount(self, event: str, amount: int) -> None:
        self.reporter.report_data_amount(
            iteration_step=self.step,
            event_name=f"tbe.{event}",
            data_bytes=amount,
            embedding_id=",".join(dict.fromkeys(self.table_names or ["<Unknown>"])),
            tbe_id=self.uuid,
        )

    def tensor(self, name: str, tensor: Tensor) -> None:
        self.amount(f"{name}_size", tensor.nbytes)
        self.amount(f"{name}_count", tensor.numel())

    def memory(self, weights: Tensor, *states: Tensor) -> None:
        # Host memory goes by the name of unified memory.
        for memory, is_used in (("hbm", not weights.is_cpu), ("uvm", weights.is_cpu)):
            tables, optimizer = weights.nbytes * is_used, sum(s.nbytes for s in states) * is_used
            self.amount(f"total_{memory}_usage", tables + optimizer)
            self.amount(f"{memory}.embeddings", tables)
            self.amount(f"{memory}.optimizer_states", optimizer)
            self.amount(f"{memory}.total_static_sparse", tables + optimizer)


@dataclass
class Observers:
    """`step` counts the forward passes. `flats` has the weights, and then each state."""

    step: int
    reporter: TBEStatsReporter | None
    multiplexer: TBEInputMultiplexer | None
    table_names: list[str] | None
    uuid: str
    flats: Held

    def __call__(
        self, indices: Tensor, offsets: Tensor, sizes: BatchSizes | None, output: Tensor
    ) -> None:
        self.step += 1
        if self.multiplexer and self.multiplexer.should_run(self.step):
            self.multiplexer.run(TBEInputInfo(indices, offsets, sizes))
        if self.reporter and self.reporter.should_report(self.step):
            report = Report(self.reporter, self.step, self.table_names, self.uuid)
            report.tensor("fwd_input", indices)
            report.memory(*self.flats.now().values())
            report.tensor("fwd_output", output)

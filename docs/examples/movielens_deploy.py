"""Trains the MovieLens DLRM compiled, saves it as each kind of artifact, and checks every one.

The data is the work of GroupLens Research at the University of Minnesota.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
from movielens import DLRM, auc, quantized, train
from movielens_data import FEATURES, DataError, Samples, load
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.package import PackageExporter, PackageImporter

from fbgemm_gpu.deploy import replace_sparse_modules, restore_sparse_modules
from fbgemm_gpu.split_embedding_configs import SparseType

Inputs = tuple[Tensor, Tensor, Tensor]  # dense features, indices and offsets
Scorer = Callable[[Tensor, Tensor, Tensor], Tensor]


class OnTensors(nn.Module):
    """The model as a server calls it."""

    def __init__(self, model: DLRM) -> None:
        super().__init__()
        self.model = model

    def forward(self, dense: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
        return self.model(SimpleNamespace(dense=dense, indices=indices, offsets=offsets))


def inputs_of(samples: Samples) -> Inputs:
    batch = samples.as_batch()
    return batch.dense, batch.indices, batch.offsets


def trained(samples: Samples, epochs: int, backend: str) -> DLRM:
    model = DLRM([samples.table_rows[name] for name in FEATURES], "rowwise_adagrad", "fp32")
    train(torch.compile(model, fullgraph=True, dynamic=True, backend=backend), samples, epochs)
    return model.eval()


def export(model: nn.Module, example: Inputs) -> ExportedProgram:
    batch = Dim("batch")
    sizes = {0: batch}, {0: Dim("indices")}, {0: len(FEATURES) * batch + 1}
    return torch.export.export(model, example, dynamic_shapes=sizes)


def as_program(model: DLRM, example: Inputs, path: Path) -> Scorer:
    torch.export.save(export(OnTensors(model), example), path)
    return torch.export.load(path).module()


def as_native_package(model: DLRM, example: Inputs, path: Path) -> Scorer:
    program = export(OnTensors(model), example)
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    return torch._inductor.aoti_load_package(str(path))


def as_graph_with_nodes(model: DLRM, example: Inputs, path: Path) -> Scorer:
    torch.export.save(export(replace_sparse_modules(OnTensors(model)), example), path)
    return restore_sparse_modules(torch.export.load(path), {"model.tables": model.tables})


def as_torchscript(model: DLRM, example: Inputs, path: Path) -> Scorer:
    torch.jit.save(torch.jit.trace(OnTensors(model), example), path)
    return torch.jit.load(path)


def as_python_package(model: DLRM, example: Inputs, path: Path) -> Scorer:
    with PackageExporter(path) as exporter:
        exporter.intern(["movielens", "movielens_data"])
        exporter.extern("**")
        exporter.save_pickle("model", "dlrm.pkl", model)
    return OnTensors(PackageImporter(path).load_pickle("model", "dlrm.pkl"))


ARTIFACTS = {
    "program.pt2": as_program,
    "native.pt2": as_native_package,
    "nodes.pt2": as_graph_with_nodes,
    "script.pt": as_torchscript,
    "package.pt": as_python_package,
}
if not hasattr(torch.jit, "trace"):  # as in PyTorch 2.16
    del ARTIFACTS["script.pt"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="where the artifacts go")
    add("--data", metavar="PATH", help="GroupLens's ml-100k folder or zip (default: fetch it)")
    add("--only", nargs="+", choices=ARTIFACTS, default=list(ARTIFACTS), help="artifacts to make")
    add("--backend", choices=("inductor", "aot_eager"), default="inductor", help="for training")
    add("--epochs", type=int, default=2)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        args.folder.mkdir(parents=True, exist_ok=True)
        training, test = load(args.data).split()
    except (DataError, OSError) as error:
        sys.exit(f"error: {error}")
    if len(test.labels.unique()) < 2:
        sys.exit("error: the ratings give no test set with both good and bad ones")
    torch.manual_seed(0)
    model = quantized(trained(training, args.epochs, args.backend), SparseType.INT8)

    # Each artifact is made from four samples, and checked on the whole test set.
    example, inputs = inputs_of(training.take(torch.arange(4))), inputs_of(test)
    with torch.no_grad():
        expected = OnTensors(model)(*inputs)
        print(f"\n{'':14}{'AUC':>8}{'size (KiB)':>12}{'largest difference':>20}")
        print(f"{'eager':14}{auc(expected, test.labels):8.4f}")
        for name in args.only:
            scores = ARTIFACTS[name](model, example, path := args.folder / name)(*inputs)
            size, difference = path.stat().st_size / 1024, (scores - expected).abs().max()
            print(f"{name:14}{auc(scores, test.labels):8.4f}{size:12.0f}{difference:20.1e}")


if __name__ == "__main__":
    main()

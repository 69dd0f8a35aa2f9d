"""TorchRec's DLRMs, and each way in which a runtime can serve one."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fbgemm_gpu.bench._tables import DLRM_BAGS, DLRM_ROWS, fill

DENSE_FEATURES = 13
# ONNX keeps a model in one file of at most 2 GiB, and its tools copy it several times.
ROWS = [min(rows, 40_000) for rows in DLRM_ROWS]
KEYS = [f"f{i}" for i in range(len(ROWS))]

# Dense features [B, 13], and ids [B, 214]: bags have MLPerf's fixed sizes, which suit ONNX best.
Request = tuple[Tensor, Tensor]
# Puts a request in the runtime's own form, and returns the call to time.
Server = Callable[[Request], Callable[[], Any]]
Recipes = Iterator[tuple[str, Server]]


def dlrm(name: str, rows: list[int], device: str = "cpu") -> Any:
    """The second version has the layers of MLPerf."""
    torchrec, dim = importlib.import_module("torchrec"), 64 if name == "dlrm" else 128
    models, cpu = importlib.import_module("torchrec.models.dlrm"), torch.device("cpu")
    configs = [
        torchrec.EmbeddingBagConfig(height, dim, f"t{i}", feature_names=[KEYS[i]])
        for i, height in enumerate(rows)
    ]
    bottom = torchrec.EmbeddingBagCollection(configs, device=torch.device(device)), DENSE_FEATURES
    if name == "dlrm":
        model = models.DLRM(*bottom, [512, 256, dim], [512, 512, 256, 1], cpu)
    else:
        model = models.DLRM_DCN(*bottom, [512, 256, dim], [1024, 1024, 512, 256, 1], 3, 512, cpu)
    generator = torch.Generator().manual_seed(0)
    for path, weight in model.named_parameters():
        if "embedding_bags" not in path:  # so that scores follow the input, and not the last bias
            spread = (2 / weight.shape[-1]) ** 0.5 if weight.dim() > 1 else 0.01
            weight.data.normal_(0, spread, generator=generator)
        elif not weight.is_meta:
            fill(weight, 0.2)
    return model


def request_of(items: int, seed: int) -> Request:
    rng, heights = np.random.default_rng(seed), np.repeat(ROWS, DLRM_BAGS)
    ranks = (heights ** rng.random((items, len(heights))) - 1).astype(np.int64)
    dense = rng.random((items, DENSE_FEATURES), np.float32)
    return torch.from_numpy(dense), torch.from_numpy(ranks * 2654435761 % heights)


def keyed_server(model: Any) -> Server:
    """A call builds its KeyedJaggedTensor, as a server must: one remembers its offsets."""
    keyed = importlib.import_module("torchrec").KeyedJaggedTensor

    def prepared(request: Request) -> Callable[[], Any]:
        dense, ids = request
        values = torch.cat([own.flatten() for own in ids.int().split(DLRM_BAGS, 1)])
        lengths = torch.tensor(DLRM_BAGS, dtype=torch.int32).repeat_interleave(len(ids))
        return lambda: model(dense, keyed(KEYS, values, lengths=lengths))

    return prepared


def _example() -> Any:
    return keyed_server(lambda *arguments: arguments)(request_of(64, 1 << 20))()


def ours(model: Any, folder: Path) -> Recipes:
    from fbgemm_gpu import deploy

    yield "optimize", keyed_server(deploy.optimize(model, _example()))


def fbgemm(model: Any, folder: Path) -> Recipes:
    """INT8 tables and frozen TorchScript, with the dense layers in FP32 or dynamic int8."""
    importlib.import_module("torchrec.inference.modules").quantize_inference_model(model)
    trace = importlib.import_module("torchrec.fx").symbolic_trace
    for name in "fp32", "dynamic":
        if name == "dynamic":
            torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)
        model(*_example())
        traced = trace(model, leaf_modules=["IntNBitTableBatchedEmbeddingBagsCodegen"])
        yield name, keyed_server(torch.jit.freeze(torch.jit.script(traced).eval()))


class _OfTensors(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        model = self.model
        tables = model.sparse_arch.embedding_bag_collection.embedding_bags.values()
        bags = zip(ids.split(DLRM_BAGS, 1), tables, strict=True)
        pooled = [nn.functional.embedding(own, table.weight).sum(1) for own, table in bags]
        return model.over_arch(model.inter_arch(model.dense_arch(dense), torch.stack(pooled, 1)))


def _onnx_files(model: Any, folder: Path) -> dict[str, Path]:
    """In FP32, and by each of ONNX Runtime's ways to int8. The second runtime finds them made."""
    paths = {name: folder / f"{name}.onnx" for name in ("fp32", "dynamic", "static", "blockwise")}
    if all(path.exists() for path in paths.values()):
        return paths
    onnx, tools = map(importlib.import_module, ("onnx", "onnxruntime.quantization"))
    example, names, plain = request_of(64, 1 << 20), ["dense", "ids"], paths["fp32"]
    axes = {name: {0: "items"} for name in names}
    torch.onnx.export(
        _OfTensors(model), example, plain, input_names=names, dynamic_axes=axes, dynamo=False
    )
    # Without VNNI its sums saturate, unless the weights take 7 bits.
    settings = {"per_channel": True, "reduce_range": not torch.cpu._is_vnni_supported()}
    tools.quantize_dynamic(plain, paths["dynamic"], ["MatMul"], **settings)
    batches = iter([dict(zip(names, (own.numpy() for own in example), strict=True))])
    reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
    static = {"activation_type": tools.QuantType.QUInt8, "op_types_to_quantize": ["Gemm"]}
    tools.quantize_static(plain, paths["static"], reader, **static, **settings)
    # This takes only MatMul, as which the dynamic quantizer's own first pass rewrites Gemm.
    products = tools.onnx_model.ONNXModel(onnx.load(plain))
    products.replace_gemm_with_matmul()
    blocks = importlib.import_module("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = blocks.MatMulNBitsQuantizer(products.model, 8, 128, True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(paths["blockwise"]))
    return paths


def _of_arrays(call: Callable[..., Any]) -> Server:
    return lambda request: partial(call, {"dense": request[0].numpy(), "ids": request[1].numpy()})


def onnxruntime(model: Any, folder: Path) -> Recipes:
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    for name, path in _onnx_files(model, folder).items():
        session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        yield name, _of_arrays(partial(session.run, None))


def openvino(model: Any, folder: Path) -> Recipes:
    core = importlib.import_module("openvino").Core()
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    for name, path in _onnx_files(model, folder).items():
        request = core.compile_model(path, "CPU", settings).create_infer_request()
        yield name, _of_arrays(partial(request.infer, share_inputs=True, share_outputs=True))


def aotinductor(model: Any, folder: Path) -> Recipes:
    """With frozen, prepacked weights. Its int8 needs torchao, and has one scale for a batch."""
    inductor, items = importlib.import_module("torch._inductor"), {0: torch.export.Dim.AUTO}
    for name in ["fp32", *["bf16"] * torch.cpu._is_avx512_bf16_supported()]:
        with torch.autocast("cpu", enabled=name == "bf16"):
            example, path = request_of(64, 1 << 20), str(folder / f"{name}.pt2")
            program = torch.export.export(_OfTensors(model), example, dynamic_shapes=(items, items))
            inductor.aoti_compile_and_package(
                program, package_path=path, inductor_configs={"freezing": True}
            )
        run = inductor.aoti_load_package(path).loader.run
        yield name, partial(lambda run, request: partial(run, list(request)), run)


# Each with the packages that it needs.
RUNTIMES: dict[str, tuple[Callable[[Any, Path], Recipes], list[str]]] = {
    "ours": (ours, []),
    "FBGEMM": (fbgemm, []),
    "ORT": (onnxruntime, ["onnx", "onnx_ir", "onnxruntime"]),
    "OpenVINO": (openvino, ["onnx", "onnx_ir", "onnxruntime", "openvino"]),
    "AOTInductor": (aotinductor, []),
}

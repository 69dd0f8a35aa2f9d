"""The table modules against the peer's: names, results, and each other's checkpoints."""

import pytest
import torch

from tests.tbe.support import request, trainer

SHAPES, TABLE_OF = [(9, 8), (30, 20)], [0, 1, 1]


def train(options, state, batches, step=None):
    """Loads `state` strictly, and takes steps. Returns outputs, gradients and the state dict."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as api

    options = dict(options)
    enums = {
        "optimizer": api.OptimType,
        "pooling_mode": api.PoolingMode,
        "weights_precision": api.SparseType,
        "weight_decay_mode": api.WeightDecayMode,
    }
    options |= {key: kind[options[key]] for key, kind in enums.items() if key in options}
    if options.get("weight_decay_mode") == api.WeightDecayMode.COWCLIP:
        options["cowclip_regularization"] = api.CowClipDefinition(
            api.CounterWeightDecayMode.L2, -1, 0.3, 0.2
        )
    elif options.get("weight_decay_mode") == api.WeightDecayMode.COUNTER:
        options["counter_based_regularization"] = api.CounterBasedRegularizationDefinition(
            api.CounterWeightDecayMode.DECOUPLE
        )
    specs = [
        (*shape, api.EmbeddingLocation.HOST, api.ComputeDevice.CPU) for shape in [(9, 8), (30, 20)]
    ]
    module = api.SplitTableBatchedEmbeddingBagsCodegen(
        specs, [0, 1, 1], stochastic_rounding=False, **options
    )
    if state is None:
        for table in module.split_embedding_weights():
            table.copy_(torch.arange(table.numel()).view_as(table).sin())
    else:
        module.load_state_dict(state)
    if step:
        module.set_optimizer_step(step)
    results = []
    for indices, offsets, weights, sizes in batches:
        weights = None if weights is None else weights.clone().requires_grad_()
        flags = torch.tensor([1, 0, 1], dtype=torch.int32)
        output = module(indices, offsets, weights, flags, sizes)
        output.backward(torch.arange(output.numel()).view_as(output).cos())
        results += [output.detach(), *([] if weights is None else [weights.grad])]
    return results, module.state_dict()


ROWWISE = {"optimizer": "EXACT_ROWWISE_ADAGRAD", "eps": 0.01}


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_clipping": True, "max_gradient": 0.5},
        {"optimizer": "EXACT_ADAGRAD", "eps": 0.01, "pooling_mode": "MEAN"},
        ROWWISE,
        ROWWISE | {"weights_precision": "FP16", "weight_decay": 0.1, "weight_decay_mode": "L2"},
        ROWWISE | {"weight_decay": 0.1, "weight_decay_mode": "COWCLIP"},
        ROWWISE | {"weight_decay": 0.1, "weight_decay_mode": "COUNTER"},
        ROWWISE | {"optimizer": "EMAINPLACE_ROWWISE_ADAGRAD"},
    ],
    ids=str,
)
def test_each_continues_the_others_training(options, peer):
    model, is_summed = trainer(SHAPES, TABLE_OF), "pooling_mode" not in options
    requests = [request(model, 4, 4, weighted=is_summed and i == 1) for i in range(3)]
    batches = [(r.indices, r.offsets, r.weights, None) for r in requests]
    if "weight_decay" not in options and is_summed:
        varied = request(model, [[1, 2], [3, 0], [2, 2]])
        batches.append((varied.indices, varied.offsets, None, varied.sizes))
    error = 2**-9 if "weights_precision" in options else 1e-5
    ours, theirs = train(options, None, batches), peer.call(train, options, None, batches)
    torch.testing.assert_close(ours, theirs, rtol=error, atol=error)
    # The peer must be told its step, or the counters' ages start again. Ours finds it in the state.
    ours, theirs = (
        train(options, theirs[1], batches),
        peer.call(train, options, dict(ours[1]), batches, len(batches)),
    )
    torch.testing.assert_close(ours, theirs, rtol=2 * error, atol=2 * error)


def convert(format, ratio, indices, offsets):
    from fbgemm_gpu import split_embedding_inference_converter as api

    specs = [(rows, 32, api.EmbeddingLocation.HOST, api.ComputeDevice.CPU) for rows in (9, 30)]
    model = torch.nn.Sequential(api.SplitTableBatchedEmbeddingBagsCodegen(specs))
    for table in model[0].split_embedding_weights():
        table.copy_(torch.randn(table.shape, generator=torch.Generator().manual_seed(0)))
    served = api.SplitEmbInferenceConverter(api.SparseType[format], ratio).convert_model(model)[0]
    state = {
        k: v for k, v in served.state_dict().items() if k not in ("weights_host", "weights_dev")
    }
    return served(indices, offsets), served.weights_host, state


@pytest.mark.parametrize("format", ["INT8", "INT4", "INT2", "FP16", "FP32"])
@pytest.mark.parametrize("ratio", [None, 0.4])
def test_the_converter_gives_the_same_bytes(format, ratio, peer):
    batch = request(trainer(SHAPES))
    arguments = format, ratio, batch.indices.int(), batch.offsets.int()
    torch.testing.assert_close(convert(*arguments), peer.call(convert, *arguments))


def describe_modules():
    """The parameters of each module's constructor and public methods."""
    import inspect

    from fbgemm_gpu import split_embedding_inference_converter as converter
    from fbgemm_gpu import split_table_batched_embeddings_ops as api

    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        # A bad index raises by default here, on purpose.
        defaults = {p.name: repr(p.default) for p in listed if p.kind != p.KEYWORD_ONLY}
        return [(name, name != "bounds_check_mode" and own) for name, own in defaults.items()]

    classes = [converter.SplitEmbInferenceConverter]
    classes += [
        getattr(api, f"{kind}TableBatchedEmbeddingBagsCodegen")
        for kind in ("Split", "Dense", "IntNBit")
    ]
    return {
        f"{kind.__name__}.{name}": parameters(member)
        for kind in classes
        for name, member in inspect.getmembers(kind, inspect.isfunction)
        if name in ("__init__", "forward") or not (name[0] == "_" or hasattr(torch.nn.Module, name))
    }


def test_signatures_are_the_peers(peer):
    ours, theirs = describe_modules(), peer.call(describe_modules)
    shared = ours.keys() & theirs.keys()
    different = [n for n in shared if ours[n][: len(theirs[n])] != theirs[n]]
    assert len(shared) > 40 and not different

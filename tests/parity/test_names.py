"""Public names, the results of small helpers, and the types of errors, against the peer's."""

import torch

from tests.parity.missing import INTERNAL_NAMES


def public_names(modules=None):
    """Each module's own classes and functions, and the classes' methods. Ours may be borrowed."""
    import contextlib
    import importlib
    import inspect
    import pathlib

    import fbgemm_gpu

    root, names = pathlib.Path(fbgemm_gpu.__file__).parent, {}
    files = (path.relative_to(root.parent).with_suffix("") for path in root.rglob("*.py"))
    for name in modules or [".".join(file.parts).removesuffix(".__init__") for file in files]:
        with contextlib.suppress(ImportError, AttributeError):  # some need Triton or a GPU
            for key, member in vars(importlib.import_module(name)).items():
                is_own = modules or getattr(member, "__module__", None) == name
                if is_own and callable(member) and key[0] != "_":
                    members = inspect.getmembers(member, inspect.isfunction)
                    methods = [f"{key}.{method}" for method, _ in members if method[0] != "_"]
                    names.setdefault(name, {})[f"{name}.{key}"] = methods
    return names


def test_each_public_name_of_the_peer_exists_or_is_listed(peer):
    theirs = peer.call(public_names)
    ours, missing = public_names(list(theirs)), set()
    for module, names in theirs.items():
        for name, methods in names.items():
            own = ours.get(module, {}).get(name)
            missing |= {name} if own is None else set(methods) - set(own)
    assert len(theirs) > 30
    assert not sorted(name for name in missing if not INTERNAL_NAMES.fullmatch(name))


def call_helpers():
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import ELEMENT_SIZE
    from fbgemm_gpu.tbe import ssd

    at, kind, made = training.EmbeddingLocation, training.SparseType, {}
    specs = [("", 5, 12, kind.INT4, at.HOST), ("", 700, 8, kind.FP16, at.MANAGED_CACHING)] * 2
    split = training.SplitState(8, 6, 0, [at.DEVICE, at.HOST], [0, 0])
    training.apply_split_helper(
        lambda name, value: made.update({name: ("buffer", value.dtype, value.tolist())}),
        lambda name, value: made.update(
            {name: (type(value).__name__, torch.tensor(value).tolist())}
        ),
        *(torch.device("cpu"), True, [0, 1, 1], split, "state", torch.half, False, True, (2, 4)),
    )
    module, ids = training.SplitTableBatchedEmbeddingBagsCodegen, torch.arange(11)
    configs = [None, *(training.MultiPassPrefetchConfig(*c) for c in [(3, 1), (3, 5), (11, 1)])]
    passes = [module.get_prefetch_passes(config, ids, -ids) for config in configs]
    turbo, unplaced = ssd.TurboSSDInferenceModule, [spec[:4] for spec in specs]
    return [
        made,
        [[(a.tolist(), b.tolist(), start) for a, b, start in own] for own in passes],
        [module.get_table_name_for_logging(names) for names in (None, ["a", "a"], ["b", "a"])],
        [str(inference.nbit_construct_split_state(specs, flag, 16, 4, flag)) for flag in (0, 1)],
        [(s.name, s.value) for s in (*ssd.DramKvPerfStat, *ssd.training.DramSsdPerfStat)],
        {key.name: size for key, size in ELEMENT_SIZE.items()},
        [turbo.estimate_hbm_gb(unplaced, 0.5), turbo._compute_cache_sets(unplaced, 1e-5, 0.9)],
        training.get_bounds_check_version_for_platform(),
    ]


def test_helpers_give_the_peers_results(peer):
    assert call_helpers() == peer.call(call_helpers)


def refusals():
    """For each bad way to make a module, the classes of the error, or None if there is none."""
    from fbgemm_gpu import split_table_batched_embeddings_ops as api
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as t

    at, on, kind, rule = t.EmbeddingLocation, t.ComputeDevice, t.SparseType, t.OptimType
    spec, served = (4, 8, at.HOST, on.CPU), ("", 4, 8, kind.INT8, at.HOST)
    buffers = [torch.zeros(31), torch.zeros(32).half(), torch.zeros(64)[::2]]
    fused = [
        *({"embedding_specs": specs} for specs in ([], [spec[:3]], [(4, 8, at.DEVICE, on.CPU)])),
        *({"embedding_specs": [spec, (4, 8, at.HOST, other)]} for other in (on.CUDA, on.MTIA)),
        *({"feature_table_map": tables} for tables in ([], [1], [0, 1])),
        *({"optimizer": own} for own in (*rule, "adam")),
        *({"weights_precision": own} for own in kind),
        *({"preallocated_host_buffers": {"weights": buffer}} for buffer in buffers),
        *({"preallocated_host_buffers": {name: torch.zeros(32)}} for name in ("momentum1", "x")),
        {"embedding_table_index_type": torch.float32},
        {"embedding_table_offset_type": torch.int16},
        {"embedding_specs": [spec, (4, 4, at.HOST, on.CPU)], "pooling_mode": t.PoolingMode.NONE},
        {"weight_decay_mode": t.WeightDecayMode.COUNTER},
        {"weight_decay_mode": t.WeightDecayMode.COWCLIP},
        {"weight_decay_mode": t.WeightDecayMode.DECOUPLE_GLOBAL},
        {"counter_based_regularization": t.CounterBasedRegularizationDefinition()},
        {"extra_optimizer_config": t.UserEnabledConfigDefinition(True)},
        {"optimizer_state_dtypes": {"momentum1": kind.INT4}},
        {"device": "nowhere"},
        {"bounds_check_mode": 17},
    ]
    calls = [("Split", {"embedding_specs": [spec]} | options) for options in fused]
    for options in [{"embedding_specs": []}, {"feature_table_map": [1]}, {"feature_table_map": []}]:
        calls.append(("Dense", {"embedding_specs": [(4, 8)], "use_cpu": True} | options))
        calls.append(("IntNBit", {"embedding_specs": [served], "device": "cpu"} | options))
    outcomes = {}
    for name, options in calls:
        key = f"{name} {options}"
        try:
            getattr(api, f"{name}TableBatchedEmbeddingBagsCodegen")(**options)
            outcomes[key] = None
        except Exception as error:
            outcomes[key] = [base.__name__ for base in type(error).__mro__]
    return outcomes


def test_what_catches_the_peers_refusal_catches_ours(peer):
    ours, theirs = refusals(), peer.call(refusals)
    # It raises its other types by accident, as when it indexes past a list.
    meant = {"AssertionError", "NotImplementedError", "RuntimeError", "ValueError"}
    both = [key for key in ours if ours[key] and (theirs.get(key) or [None])[0] in meant]
    assert len(both) > 15 and theirs.keys() <= ours.keys()
    assert not {
        key: (ours[key][0], theirs[key][0]) for key in both if theirs[key][0] not in ours[key]
    }

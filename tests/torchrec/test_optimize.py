"""`deploy.optimize` on TorchRec's own models and collections."""

import pytest
import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection
from torchrec.modules import crossnet
from torchrec.modules.feature_processor_ import PositionWeightedModule
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from fbgemm_gpu import deploy
from tests.serving.models import DENSE, DIM, ROWS, bags
from tests.serving.support import Function, assert_same, error, exact, left_in_pytorch

KEYS = ["user", "item", "history"]


def collection(is_weighted=False):
    pooling = PoolingType.SUM if is_weighted else PoolingType.MEAN
    configs = [
        EmbeddingBagConfig(ROWS, DIM, "films", feature_names=KEYS[1:], pooling=pooling),
        EmbeddingBagConfig(ROWS, DIM, "users", feature_names=KEYS[:1]),
    ]
    tables = EmbeddingBagCollection(configs, is_weighted)
    for weight in tables.parameters():
        nn.init.normal_(weight, 0, 0.5)
    return tables


def request(items, keys=KEYS, is_weighted=False):
    ids, offsets = bags(len(keys) * items)
    weights = torch.rand(len(ids)) if is_weighted else None
    return torch.rand(items, DENSE), KeyedJaggedTensor(keys, ids, weights, offsets=offsets)


def crossed():
    def forward(dense, features, tables, **networks):
        x = KeyedTensor.regroup([tables(features)], [KEYS[::-1]])[0]
        return sum(network(x) for network in networks.values())

    width = 3 * DIM
    networks = {
        "full": crossnet.CrossNet(width, 1),
        "vector": crossnet.VectorCrossNet(width, 1),
        "mixture": crossnet.LowRankMixtureCrossNet(width, 1, 2, 8),
    }
    return Function(forward, tables=collection(), **networks)


def sequences():
    def forward(dense, features, tables, top):
        padded = tables(features)["history"].to_padded_dense(3)
        lengths = features["history"].lengths()
        return top(padded.flatten(1)) / lengths.clamp(min=1)[:, None]

    tables = EmbeddingCollection([EmbeddingConfig(ROWS, DIM, "films", feature_names=KEYS[1:])])
    return Function(forward, tables=tables, top=nn.Linear(3 * DIM, 2))


def hashed_and_weighted_by_position():
    def forward(dense, features, tables, plain):
        ids = features.values() * 7 % ROWS
        hashed = KeyedJaggedTensor(features.keys(), ids, lengths=features.lengths())
        own = plain(features["item"].values() // 2, features["item"].offsets()[:-1])
        return torch.cat([tables(hashed).values(), own], 1)

    weights = {key: PositionWeightedModule(4) for key in KEYS}
    tables = FeatureProcessedEmbeddingBagCollection(collection(True), weights)
    for own in weights.values():
        nn.init.normal_(own.position_weight)
    return Function(forward, tables=tables, plain=nn.EmbeddingBag(ROWS, DIM))


def dlrm(is_weighted=False):
    return DLRM(collection(is_weighted), DENSE, [32, DIM], [40, 1])


MODELS = {
    "dlrm": dlrm,
    "dcn": lambda: DLRM_DCN(collection(), DENSE, [DIM], [40, 1], 2, 8),
    "projection": lambda: DLRM_Projection(collection(), DENSE, [DIM], [8, 1], [DIM * 2], [DIM * 3]),
    "deepfm": lambda: SimpleDeepFMNN(DENSE, collection(), 20, 5),
    "crossed": crossed,
    "sequences": sequences,
    "quantized": lambda: quantize_inference_model(dlrm()),
    "quantized_sequences": lambda: quantize_inference_model(sequences()),
}


@pytest.mark.parametrize(
    ("name", "keys"), [*((name, KEYS) for name in MODELS), ("quantized", [*KEYS[1:], KEYS[0]])]
)
def test_one_plan_takes_features_in_any_order(name, keys, tmp_path):
    model = MODELS[name]().eval()
    tables = {"quantized": "sparse_arch", "quantized_sequences": "parts.tables"}.get(name)
    kept = {"": "fp32", tables: "int8"} if tables else "fp32"
    deploy.optimize(model, request(2, keys), precision=kept).save(tmp_path / "model.fbg")
    served = deploy.load(tmp_path / "model.fbg")
    for items in 1, 30:
        assert_same(served, model, request(items))
    dense, features = request(5, ["extra", *KEYS[::-1]])
    assert torch.equal(served(dense, features), served(dense, features.permute([3, 2, 1])))


def test_features_that_a_model_hashes_and_weighs_by_position():
    model = hashed_and_weighted_by_position()
    served = exact(model, request(4))
    assert left_in_pytorch(served) == []
    assert_same(served, model, request(30))
    long = KeyedJaggedTensor(KEYS, torch.arange(7), lengths=torch.tensor([1, 5, 1]))
    with pytest.raises(RuntimeError, match="has 5 ids, but the model has weights for 4"):
        served(torch.rand(1, DENSE), long)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_features_with_one_id_for_each_item(is_quantized):
    def forward(dense, features, tables):
        rows = tables(features)
        return torch.cat([dense, *(rows[key].values() for key in KEYS)], 1)

    def one_each(items):
        ids = torch.randint(ROWS, (3 * items,))
        return torch.rand(items, DENSE), KeyedJaggedTensor(KEYS, ids, lengths=torch.ones_like(ids))

    tables = EmbeddingCollection([EmbeddingConfig(ROWS, DIM, "all", feature_names=KEYS)])
    model = Function(forward, tables=tables)
    model = quantize_inference_model(model) if is_quantized else model
    served = deploy.optimize(model, one_each(4), precision=None if is_quantized else "fp32")
    assert left_in_pytorch(served) == []
    assert_same(served, model, one_each(9))
    with pytest.raises(RuntimeError, match="but the model takes 1 for each of 9 items"):
        served(*request(9))


def test_weights_and_wrong_features():
    model = dlrm(is_weighted=True).eval()
    served = deploy.optimize(model, request(5, is_weighted=True))
    assert left_in_pytorch(served) == []
    assert 0 < error(served, model, request(300, is_weighted=True)) < 0.09
    with pytest.raises(RuntimeError, match="must have weights"):
        served(*request(3))
    with pytest.raises(RuntimeError, match=r"lacks the features \['user'\]"):
        served(*request(3, KEYS[1:], True))
    with pytest.raises(RuntimeError, match="elements, but needs"):
        served(request(4)[0], request(3, KEYS, True)[1])


def test_a_model_that_reads_features_by_position_refuses_another_order():
    def forward(dense, features, table):
        return table(features.values(), features.offsets()).view(3, -1, DIM).sum(0)

    model = Function(forward, table=nn.EmbeddingBag(ROWS, DIM, include_last_offset=True))
    served = exact(model, request(4))
    assert_same(served, model, request(7))
    with pytest.raises(RuntimeError, match="reads them by position"):
        served(*request(7, KEYS[::-1]))


def test_jagged_results_stay_jagged():
    model = EmbeddingCollection([EmbeddingConfig(ROWS, DIM, "films", feature_names=KEYS[1:])])
    served, features = exact(model, request(4)[1]), request(9)[1]
    for name, wanted in model(features).items():
        torch.testing.assert_close(served(features)[name].values(), wanted.values())
        assert torch.equal(served(features)[name].lengths(), wanted.lengths())

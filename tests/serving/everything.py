"""A small model with every kind of step. `python -m tests.serving.everything FOLDER` saves it."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from fbgemm_gpu import deploy
from fbgemm_gpu.nn import DynamicEmbeddingBag
from tests.serving.models import bags

FOLDER = Path(__file__).parents[2] / "fbgemm_cpu/tests/stored"
NAMES = ("dense", "ids", "words", "offsets", "weights", "output.0", "output.1")


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.fields = nn.Embedding(9, 16)
        self.words = nn.EmbeddingBag(9, 16, mode="sum", include_last_offset=True)
        self.users = DynamicEmbeddingBag(16, lr=1.0)
        self.users(torch.arange(-4, 4).view(4, 2)).backward(torch.randn(4, 16))
        self.each, self.gate, self.top = nn.Linear(16, 16), nn.Linear(3, 4), nn.Linear(36, 8)

    def forward(self, dense, ids, words, offsets, weights):
        pooled = [self.words(words % 9, offsets, weights), self.users(ids)]
        vectors = torch.cat(
            [self.fields((ids + dense[:, :2].long()) % 9), torch.stack(pooled, 1)], 1
        )
        vectors = F.layer_norm(self.each(vectors), [16])
        gates, chosen = self.gate(dense).topk(2)
        experts = vectors.gather(1, chosen[..., None].expand(-1, -1, 16))
        mixed = (gates.softmax(1)[:, None] @ experts)[:, 0]
        others = [(vectors @ vectors.mT)[:, 0, 1:] / 16, ids[:, :1] / 4, vectors.amax(1)]
        return self.top(torch.cat([mixed.tanh(), *others], 1)).amax(1), ids * 3


def request(items):
    words, offsets = bags(items, 9)
    ids = torch.randint(-5, 5, (items, 2))
    return torch.rand(items, 3) * 3, ids, words, offsets, torch.rand(len(words))


def served():
    precision = {"words": "int4", "each": "bf16", "gate": "fp32", "": "int8"}
    return deploy.optimize(Everything(), request(4), precision=precision)


def read_request(path):
    lines = {name: values for name, *values in map(str.split, Path(path).read_text().splitlines())}
    dense, ids, words, offsets, weights, scores, triples = (
        torch.tensor([float(x) for x in lines[name]]) for name in NAMES
    )
    inputs = dense.view(-1, 3), ids.view(-1, 2).long(), words.long(), offsets.long(), weights
    return inputs, (scores, triples.view(-1, 2).long())


if __name__ == "__main__":
    torch.manual_seed(0)
    model, inputs, folder = served(), request(7), Path(sys.argv[1])
    model.save(folder / "model-1.fbg")
    pairs = zip(NAMES, (*inputs, *model(*inputs)), strict=True)
    lines = [" ".join([name, *map(str, values.flatten().tolist())]) for name, values in pairs]
    (folder / "request-1.txt").write_text("\n".join(lines) + "\n")

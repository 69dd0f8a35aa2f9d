"""A small model in plain PyTorch, and its batches."""

import copy

import torch
from torch import nn

import fbgemm_gpu.nn


class Model(nn.Module):
    """The items' table is used twice."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(30, 6, padding_idx=0)
        self.tags = nn.EmbeddingBag(20, 6, mode="sum")
        self.top = nn.Linear(6, 1)

    def forward(self, history, target, tags):
        return self.top(self.items(history).mean(1) * self.items(target) + self.tags(tags))


def batch(seed, size=5):
    generator = torch.Generator().manual_seed(seed)
    shapes = (30, (size, 3)), (30, (size,)), (20, (size, 2))
    return [torch.randint(rows, shape, generator=generator) for rows, shape in shapes]


def pair():
    """A model, and a converted copy."""
    model = Model()
    return model, fbgemm_gpu.nn.convert(copy.deepcopy(model))


def loss(model, seed):
    return (model(*batch(seed)).float() - 1).square().mean()


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss(model, seed).backward()
        optimizer.step()


def assert_same_gradients(ours, stock, **tolerances):
    for own, other in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(own.grad.to_dense(), other.grad.to_dense(), **tolerances)


def assert_summed(gradient):
    assert gradient.is_sparse and gradient.is_coalesced()
    assert (gradient.indices()[0].diff() > 0).all()

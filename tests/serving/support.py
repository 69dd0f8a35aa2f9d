import torch
from torch import nn
from torch.utils._pytree import tree_flatten

from fbgemm_gpu import deploy


def left_in_pytorch(served):
    return [step.kind for step in served.steps if step.precision == "PyTorch"]


def kinds(served):
    return [step.kind for step in served.steps]


def exact(model, example):
    return deploy.optimize(model, example, precision="fp32")


@torch.no_grad()
def assert_same(served, model, request, tolerance=1e-4):
    """FP32 sums of a hundred terms of about 1, in another order, differ by less than that."""
    (ours, structure), (theirs, wanted) = (tree_flatten(f(*request)) for f in (served, model))
    assert structure == wanted
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


@torch.no_grad()
def error(served, model, request):
    """The largest of the outputs' distances from the model's, over their spread."""
    ours, theirs = (tree_flatten(f(*request))[0] for f in (served, model))
    pairs = zip(ours, theirs, strict=True)
    return max(float((a - b).norm() / (b - b.mean()).norm()) for a, b in pairs)


class Function(nn.Module):
    def __init__(self, function, **modules):
        """`function` takes the inputs, and then the modules by name."""
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(modules)

    def forward(self, *inputs):
        return self.function(*inputs, **self.parts)

"""A captured step must equal the eager one, bit for bit."""

import pytest
import torch

from fbgemm_gpu import nn, optim
from fbgemm_gpu.split_embedding_configs import SparseType
from tests.tbe.configurations import CONFIGURATIONS
from tests.triton.support import CACHED, DEVICE, batch_of, gpu_server, gpu_trainer, on_cpu


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def step(module, batch):
    output = module(*batch)
    output.backward(output.detach())
    return output.detach()


@pytest.mark.parametrize(
    ("name", "precision", "location"),
    [("adam", "FP16", DEVICE), ("rowwise", "FP32", CACHED), ("global_decay", "BF16", DEVICE)],
)
def test_replays_follow_the_noise_the_step_and_the_rate(gpu, name, precision, location):
    options = CONFIGURATIONS[name] | {"weights_precision": SparseType[precision]}
    ours, eager = (gpu_trainer([location] * 2, **options) for _ in "ab")
    batch = batch_of(1, 2, 3, 1)
    step(ours, batch), step(eager, batch)  # compiles
    graph, output = captured(lambda: step(ours, batch))
    for number, is_replayed in enumerate([True, True, False, True]):
        batch[0].copy_(torch.tensor([1, number, 3, 8 - number]))
        for module in ours, eager:
            module.set_learning_rate(0.1 / (1 + number // 2))
        found = (graph.replay(), output)[1] if is_replayed else step(ours, batch)
        assert torch.equal(found, step(eager, batch))
    states = on_cpu(ours.state_dict()), on_cpu(eager.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_later_graph_may_be_replayed_first(gpu):
    served, bag = gpu_server(), nn.EmbeddingBag(9, 4).to(gpu).requires_grad_(False)
    batch = batch_of(1, 2, 3, 1)

    def call():
        return served(*batch), bag(batch[0].view(2, 2))

    expected = call()
    for graph, output in reversed([captured(call), captured(call)]):
        graph.replay()
        assert all(map(torch.equal, output, expected))


def test_a_replay_reports_a_bad_id(gpu):
    module, batch = gpu_trainer(), batch_of(1, 2, 3, 1)
    step(module, batch)
    graph, _ = captured(lambda: step(module, batch))
    batch[0][3:].fill_(77)
    graph.replay()
    with pytest.raises(RuntimeError, match=r"indices\[3\] was 77, but table 1 has 9 rows"):
        module.state_dict()


def test_what_a_graph_cannot_follow_is_refused(gpu):
    ids, growing = torch.tensor([[1, 2]]).to(gpu), nn.DynamicEmbeddingBag(4, device=gpu).eval()
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot hold a table that grows"):
        captured(lambda: growing(ids))
    bag = nn.EmbeddingBag(9, 4).to(gpu)
    optimizer = optim.SGD(bag.parameters(), 0.1, in_backward=True)
    bag(ids).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="would not see this optimizer's step count"):
        captured(lambda: bag(ids).sum().backward())

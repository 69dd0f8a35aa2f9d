"""Recommenders as people write them. Each has `request(items)`, which makes its arguments."""

from dataclasses import dataclass
from itertools import combinations, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROWS, DIM, FIELDS, DENSE = 50, 16, 5, 7


def mlp(*sizes, activation=nn.ReLU):
    layers = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def bags(count, rows=ROWS, longest=4):
    """Ids, and offsets that end with their number."""
    offsets = F.pad(torch.randint(longest + 1, (count,)).cumsum(0), (1, 0))
    return torch.randint(rows, (int(offsets[-1]),)), offsets


class Fields(nn.Module):
    """Takes dense features and one id for each field."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, DIM) for _ in range(FIELDS))

    def vectors(self, ids):
        return [table(ids[:, field]) for field, table in enumerate(self.tables)]

    def request(self, items):
        return torch.rand(items, DENSE), torch.randint(ROWS, (items, FIELDS))


COUNT = FIELDS + 1
UPPER = torch.triu_indices(COUNT, COUNT, 1)
LEFT, RIGHT = zip(*((i, j) for i in range(COUNT) for j in range(i)), strict=True)
MASK = torch.ones(COUNT, COUNT).triu(1).bool()
INTERACTIONS = {
    "bmm": lambda x: torch.bmm(x, x.transpose(1, 2))[:, UPPER[0], UPPER[1]],
    "lists": lambda x: (x @ x.mT)[:, torch.tensor(LEFT), torch.tensor(RIGHT)],
    "einsum": lambda x: torch.einsum("bid,bjd->bij", x, x).flatten(1)[
        :, UPPER[0] * COUNT + UPPER[1]
    ],
    "mask": lambda x: (x @ x.mT)[:, MASK],
    "masked_select": lambda x: torch.masked_select(x @ x.mT, MASK).reshape(x.shape[0], -1),
    "whole mask": lambda x: (z := x @ x.mT)[torch.ones_like(z).triu(1).bool()].view(len(x), -1),
    "combinations": lambda x: torch.stack(
        [(x[:, i] * x[:, j]).sum(1) for i, j in torch.combinations(torch.arange(COUNT)).tolist()], 1
    ),
    "pairs": lambda x: (x[:, list(LEFT)] * x[:, list(RIGHT)]).sum(-1),
    "broadcast": lambda x: (x[:, None] * x[:, :, None]).sum(3)[:, UPPER[0], UPPER[1]],
    "loop": lambda x: torch.cat(
        [(a * b).sum(1, keepdim=True) for a, b in combinations(x.unbind(1), 2)], 1
    ),
    "rows": lambda x: torch.cat([(x @ x.mT)[:, i, i + 1 :] for i in range(COUNT - 1)], 1),
    "gather": lambda x: (
        (x @ x.mT).view(len(x), -1).gather(1, (UPPER[0] * COUNT + UPPER[1]).expand(len(x), -1))
    ),
}


class DLRM(Fields):
    def __init__(self, interaction="bmm"):
        super().__init__()
        self.bottom, self.top = mlp(DENSE, 40, DIM), mlp(DIM + 15, 64, 33, 1)
        self.interaction = INTERACTIONS[interaction]

    def forward(self, dense, ids):
        x = self.bottom(dense)
        products = self.interaction(torch.stack([x, *self.vectors(ids)], 1))
        return torch.sigmoid(self.top(torch.cat([x, products], 1))).squeeze(1)


class CrossNetworks(Fields):
    """DCN's vector, matrix and low-rank layers, beside a deep network with batch norm."""

    def __init__(self):
        super().__init__()
        width = FIELDS * DIM + DENSE
        self.w, self.b = (nn.Parameter(torch.randn(2, width) * 0.1) for _ in range(2))
        self.full = nn.Parameter(torch.randn(width, width) * 0.1)
        self.down, self.up = nn.Linear(width, 32, bias=False), nn.Linear(32, width)
        self.deep = nn.Sequential(
            nn.Linear(width, 48), nn.BatchNorm1d(48), nn.ReLU(inplace=True), nn.Dropout(0.5)
        )
        self.deep[1].running_mean.normal_()
        self.deep[1].running_var.uniform_(0.5, 2)
        self.out = nn.Linear(width + 48, 1)

    def forward(self, dense, ids):
        x0 = torch.cat([torch.log1p(dense), *self.vectors(ids)], -1)
        x = x0 * (x0 @ self.w[0]).unsqueeze(1) + self.b[0] + x0
        x = x0 * (x * self.w[1]).sum(1, keepdim=True) + self.b[1] + x
        x = x0 * torch.matmul(self.full, x.unsqueeze(2)).squeeze(2) + x
        x = torch.addcmul(x, x0, self.up(self.down(x)))
        return self.out(torch.cat([x, self.deep(x0)], 1))


class DeepFM(nn.Module):
    """All fields share one table, and ids arrive as floats beside the dense features."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Embedding(ROWS * FIELDS, dim) for dim in (1, DIM))
        self.register_buffer("starts", torch.arange(FIELDS) * ROWS)
        self.deep = mlp(FIELDS * DIM + DENSE, 64, 32, 1, activation=nn.PReLU)
        self.bias = nn.Parameter(torch.ones(1))

    def forward(self, x):
        ids = x[:, :FIELDS].long() + self.starts
        vectors = self.second(ids)
        pairs = 0.5 * (vectors.sum(1) ** 2 - vectors.pow(2).sum(1)).sum(1, keepdim=True)
        score = self.first(ids).sum(1) + self.bias
        score += pairs / DIM
        deep = self.deep(torch.cat([vectors.view(x.size(0), -1), x[:, FIELDS:]], 1))
        return torch.sigmoid((score + deep).squeeze())

    def request(self, items):
        return (torch.cat([torch.randint(ROWS, (items, FIELDS)), torch.rand(items, DENSE)], 1),)


class MMoE(Fields):
    def __init__(self):
        super().__init__()
        width = FIELDS * DIM + DENSE
        self.experts = nn.ModuleList(mlp(width, 40, 24, activation=nn.GELU) for _ in range(3))
        self.gates = nn.ModuleList(nn.Linear(width, 3) for _ in range(4))
        self.towers = nn.ModuleList(mlp(24, 16, 1, activation=nn.SiLU) for _ in range(4))
        self.norm = nn.LayerNorm(width)

    def forward(self, dense, ids):
        x = self.norm(torch.cat([*self.vectors(ids), dense], 1))
        experts = [expert(x) for expert in self.experts]
        gates = [gate(x).softmax(-1) for gate in self.gates]
        mixed = [
            (gates[0].unsqueeze(-1) * torch.stack(experts, 1)).sum(1),
            torch.bmm(torch.stack(experts, 2), gates[1].unsqueeze(2)).squeeze(2),
            torch.einsum("be,ebh->bh", gates[2], torch.stack(experts)),
            sum(gates[3][:, i : i + 1] * expert for i, expert in enumerate(experts)),
        ]
        return {f"task{i}": tower(mixed[i]).view(-1) for i, tower in enumerate(self.towers)}


class StackedExperts(Fields):
    """Each layer of all the experts is one parameter."""

    def __init__(self):
        super().__init__()
        width = FIELDS * DIM
        self.w1 = nn.Parameter(torch.randn(4, width, 32) / 9)
        self.w2, self.b2 = nn.Parameter(torch.randn(4, 32, 8) / 5), nn.Parameter(torch.randn(4, 8))
        self.gate = nn.Linear(DENSE, 4)

    def forward(self, dense, ids):
        hidden = torch.einsum("bd,edh->beh", torch.cat(self.vectors(ids), 1), self.w1).tanh()
        experts = F.leaky_relu(torch.einsum("beh,eho->beo", hidden, self.w2) + self.b2)
        mixed = (F.softmax(self.gate(dense), 1)[:, None] @ experts)[:, 0]
        return mixed.log_softmax(1), experts.transpose(0, 1)


@dataclass
class Viewer:
    id: Tensor
    history: Tensor
    label: Tensor | None = None


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, DIM, padding_idx=0)
        self.tags = nn.EmbeddingBag(ROWS, DIM, mode="mean")
        self.user_tower, self.item_tower = mlp(2 * DIM, 48, 24), mlp(2 * DIM, 48, 24)

    def forward(self, viewer, item, temperature=0.5):
        seen = (viewer.history != 0).unsqueeze(-1).float()
        past = (self.items(viewer.history) * seen).sum(1) / seen.sum(1).clamp(min=1)
        user = self.user_tower(torch.cat([self.users(viewer.id % ROWS), past], 1))
        tags = self.tags(item["tags"], item["starts"])
        film = self.item_tower(torch.cat([self.items(item["id"]), tags], 1))
        cosine = (F.normalize(user, dim=1) * F.normalize(film, dim=1)).sum(1)
        return cosine / temperature + F.cosine_similarity(user, film)

    def request(self, items):
        tags, offsets = bags(items)
        history = torch.randint(ROWS, (items, 6)) * (torch.rand(items, 6) < 0.6)
        item = {"id": torch.randint(ROWS, (items,)), "tags": tags, "starts": offsets[:-1]}
        return Viewer(torch.randint(-(2**40), 2**40, (items,)), history), item


class WideAndDeep(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.EmbeddingBag(1000, 1, mode="sum", include_last_offset=True)
        self.peaks = nn.EmbeddingBag(ROWS, DIM, mode="max")
        self.means = nn.EmbeddingBag(ROWS, 19, mode="mean", padding_idx=3)
        self.table = nn.Parameter(torch.randn(ROWS, DIM))
        self.deep = mlp(2 * DIM + 19 + DENSE, 50, 1, activation=nn.ELU)

    def forward(self, dense, ids, words, offsets, weights):
        crossed = (ids[:, 0] * 31 + ids[:, 1]) % ROWS
        parts = [self.peaks(ids), self.means(ids), self.table[crossed - 7], (dense - 0.5) / 0.3]
        wide = self.wide(words, offsets, per_sample_weights=weights)
        return (wide + self.deep(torch.cat(parts, 1))).flatten()

    def request(self, items):
        words, offsets = bags(items, 1000)
        ids = torch.randint(ROWS, (items, 4)) % 8
        return torch.rand(items, DENSE), ids, words.int(), offsets.int(), torch.rand(len(words))


class ListsOfBags(nn.Module):
    """As the first DLRM takes them: a list of each table's ids, and one matrix of their starts."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(ROWS, DIM, mode="sum") for _ in range(3))
        self.top = mlp(3 * DIM + DENSE, 40, 1)

    def forward(self, dense, starts, ids):
        pooled = [
            table((ids[i] * 31 // 7).clamp(max=200) % ROWS, starts[i])
            for i, table in enumerate(self.tables)
        ]
        return self.top(torch.cat([dense, *pooled], 1)).clamp(-0.9, 0.9)

    def request(self, items):
        ids, offsets = zip(*(bags(items) for _ in self.tables), strict=True)
        return torch.rand(items, DENSE), torch.stack(offsets)[:, :-1], list(ids)


class Attention(Fields):
    """AutoInt's layer, a transformer's, DIN's pooling, SENet's gate and xDeepFM's convolution."""

    def __init__(self):
        super().__init__()
        self.heads = nn.MultiheadAttention(DIM, 2, batch_first=True)
        self.block = nn.TransformerEncoderLayer(DIM, 2, 32, batch_first=True)
        self.score, self.squeeze = mlp(4 * DIM, 20, 1), mlp(FIELDS, 3, FIELDS)
        self.compress, self.out = nn.Conv1d(FIELDS * FIELDS, 9, 1), nn.Linear(DIM + 9, 2)

    def forward(self, dense, ids):
        x = torch.stack(self.vectors(ids), 1)
        x = x * self.squeeze(x.mean(-1)).sigmoid().unsqueeze(-1)
        x = self.block(x + self.heads(x, x, x)[0], src_key_padding_mask=ids < 5)
        query = x[:, :1].expand_as(x)
        scores = self.score(torch.cat([query, x, query - x, query * x], -1)).squeeze(-1)
        pooled = (scores.masked_fill(ids > 40, -1e9).softmax(1).unsqueeze(1) @ x).squeeze(1)
        outer = torch.einsum("bhd,bmd->bhmd", x, x).reshape(-1, FIELDS * FIELDS, DIM)
        return self.out(torch.cat([pooled, self.compress(outer).relu().sum(-1)], 1))

    def request(self, items):
        dense, ids = super().request(items)
        return dense, torch.cat([ids[:, :-1], ids[:, -1:].clamp(min=5)], 1)


class Batched(nn.Module):
    """This library's tables, with their offsets summed from lengths."""

    def __init__(self, tables):
        super().__init__()
        self.tables, self.top = tables, mlp(3 * DIM + DENSE, 40, 1)

    def forward(self, dense, ids, lengths):
        pooled = self.tables(ids, F.pad(lengths.cumsum(0), (1, 0)).to(ids.dtype))
        return self.top(torch.cat([pooled.float(), dense], 1))

    def request(self, items):
        ids, offsets = bags(3 * items)
        return torch.rand(items, DENSE), ids.int(), offsets.diff()


MODELS = [
    DLRM,
    CrossNetworks,
    DeepFM,
    MMoE,
    StackedExperts,
    TwoTowers,
    WideAndDeep,
    ListsOfBags,
    Attention,
]

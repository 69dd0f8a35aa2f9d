"""Trains SASRec on MovieLens-100k to predict each user's next film, and serves it with `top_k`.

Each user's last film is held out, and ranked among all those that the user had not yet rated.
The data is the work of GroupLens Research at the University of Minnesota.
"""

import argparse
import statistics
import sys
import time

import torch
from movielens_data import FEATURES, DataError, load
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, pad, scaled_dot_product_attention
from tqdm import tqdm

from fbgemm_gpu.nn import functional

DIMENSION, HEADS, LAYERS, LONGEST = 64, 2, 2, 200
BATCH_SIZE, NEGATIVES, TEMPERATURE, DROPOUT = 64, 128, 0.1, 0.2
RESULTS = 10


class SASRec(nn.Module):
    """Sequences lie end to end, and `offsets` say where each starts."""

    def __init__(self, items: int) -> None:
        super().__init__()
        self.items, self.positions = (nn.Embedding(n, DIMENSION) for n in (items, LONGEST))
        for table in self.items, self.positions:
            nn.init.normal_(table.weight, std=0.05)
        self.dropout = nn.Dropout(DROPOUT)
        self.projections, self.networks = nn.ModuleList(), nn.ModuleList()
        for _ in range(LAYERS):
            project = nn.Linear(DIMENSION, 3 * DIMENSION)
            network = nn.Linear(DIMENSION, DIMENSION), nn.ReLU(), nn.Linear(DIMENSION, DIMENSION)
            self.projections.append(nn.Sequential(nn.LayerNorm(DIMENSION), project))
            self.networks.append(nn.Sequential(nn.LayerNorm(DIMENSION), *network))

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        """The user's taste after each film, [total, DIMENSION]."""
        to_go = offsets[1:].repeat_interleave(offsets.diff()) - 1 - torch.arange(len(ids))
        x = self.dropout(self.items(ids) * DIMENSION**0.5 + self.positions(to_go))
        for project, network in zip(self.projections, self.networks, strict=True):
            q, k, v = project(x).unflatten(1, (3, HEADS, -1)).unbind(1)
            x = x + self.attend(q, k, v, offsets).flatten(1)
            x = x + network(x)
        return normalize(x)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
        return functional.jagged_attention(q, k, v, offsets, causal=True)

    def loss(self, tastes: Tensor, targets: Tensor, negatives: Tensor) -> Tensor:
        return functional.sampled_softmax_loss(
            tastes, self.items.weight, targets, negatives, temperature=TEMPERATURE, normalize=True
        )

    def recommend(self, tastes: Tensor, seen: Tensor, offsets: Tensor) -> Tensor:
        rows = torch.ops.fbgemm.FloatToFused8BitRowwiseQuantized(normalize(self.items.weight))
        return functional.top_k(tastes, rows, RESULTS, exclude=seen, exclude_offsets=offsets)[1]


class PlainSASRec(SASRec):
    """The same model in PyTorch alone. It pads only for attention."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
        lengths = offsets.diff()
        is_real = torch.arange(int(lengths.max())) < lengths[:, None]
        places = is_real.flatten().nonzero()[:, 0]
        flat = (
            x.new_zeros(is_real.numel(), *x.shape[1:]).index_copy_(0, places, x) for x in (q, k, v)
        )
        padded = (x.unflatten(0, is_real.shape).transpose(1, 2) for x in flat)
        mixed = scaled_dot_product_attention(*padded, is_causal=True)
        return mixed.transpose(1, 2).flatten(0, 1).index_select(0, places)

    def loss(self, tastes: Tensor, targets: Tensor, negatives: Tensor) -> Tensor:
        # With so few films, scoring them all is faster than gathering the sampled ones' rows.
        ids = torch.cat([targets[:, None], negatives], 1)
        logits = (tastes @ normalize(self.items.weight).T).gather(1, ids) / TEMPERATURE
        logits = logits.masked_fill(pad(negatives == targets[:, None], (1, 0)), -torch.inf)
        return cross_entropy(logits, torch.zeros_like(targets))

    def recommend(self, tastes: Tensor, seen: Tensor, offsets: Tensor) -> Tensor:
        scores = tastes @ normalize(self.items.weight).T
        scores[torch.repeat_interleave(offsets.diff()), seen] = -torch.inf
        return scores.topk(RESULTS).indices


def jagged(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    return torch.cat(sequences), torch.tensor([0, *map(len, sequences)]).cumsum(0)


def train(model: SASRec, histories: list[Tensor], epochs: int) -> float:
    """Returns the median seconds of a step."""
    optimizer, seconds = torch.optim.Adam(model.parameters(), 3e-3, fused=True), []
    batches = [b for _ in range(epochs) for b in torch.randperm(len(histories)).split(BATCH_SIZE)]
    for users in (progress := tqdm(batches, type(model).__name__, unit="step")):
        recent = [histories[user][-LONGEST - 1 :] for user in users]
        ids, offsets = jagged([history[:-1] for history in recent])
        targets = torch.cat([history[1:] for history in recent])
        negatives = torch.randint(model.items.num_embeddings, (len(ids), NEGATIVES))
        start = time.perf_counter()
        loss = model.loss(model(ids, offsets), targets, negatives)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return statistics.median(seconds)


@torch.no_grad()
def evaluate(model: SASRec, histories: list[Tensor], targets: Tensor) -> tuple[float, float]:
    """The hit rate and the NDCG."""
    ids, offsets = jagged([history[-LONGEST:] for history in histories])
    tastes = model.eval()(ids, offsets)[offsets[1:] - 1]
    hits = (model.recommend(tastes, *jagged(histories)) == targets[:, None]).float()
    gains = hits / torch.arange(2, RESULTS + 2).log2()
    return hits.sum(1).mean().item(), gains.sum(1).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", metavar="PATH", help="GroupLens's ml-100k folder or zip (default: fetch it)")
    add("--compare", action="store_true", help="train the same model in plain PyTorch too")
    add("--epochs", type=int, default=20)
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    try:
        samples = load(args.data)
    except DataError as error:
        sys.exit(f"error: {error}")
    # The samples are in order of time.
    users, films = (samples.bags[FEATURES.index(name)][:, 0] for name in ("user", "item"))
    rated = films[users.argsort(stable=True)].split(users.bincount().tolist())
    rated = [history for history in rated if len(history) >= 3]
    if not rated or samples.table_rows["item"] < RESULTS:
        sys.exit(f"error: this needs {RESULTS} films, and a user who rated 3")
    histories, targets = [history[:-1] for history in rated], torch.stack([h[-1] for h in rated])

    lines = [f"{'':12}{f'hit rate@{RESULTS}':>14}{f'NDCG@{RESULTS}':>10}{'step (ms)':>12}"]
    for kind in (SASRec, PlainSASRec)[: 1 + args.compare]:
        torch.manual_seed(args.seed)
        seconds = train(model := kind(samples.table_rows["item"]), histories, args.epochs)
        hit_rate, ndcg = evaluate(model, histories, targets)
        lines.append(f"{kind.__name__:12}{hit_rate:14.4f}{ndcg:10.4f}{seconds * 1e3:12.1f}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

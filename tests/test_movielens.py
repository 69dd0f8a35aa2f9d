import random
import sys

import pytest
import torch

from fbgemm_gpu import deploy
from tests.examples import import_example

movielens = import_example("movielens")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Files in GroupLens's format, in which even users like most films and odd ones few."""
    folder, draw = tmp_path_factory.mktemp("ml-100k"), random.Random(0)
    users, items = range(1, 41), range(1, 31)
    ratings = []
    for time in range(6000):
        user, item = draw.choice(users), draw.choice(items)
        likes = item % 5 != 0 if user % 2 == 0 else item % 5 == 1
        ratings.append(f"{user}\t{item}\t{5 if likes else 2}\t{time}\n")
    (folder / "u.data").write_text("".join(ratings))
    (folder / "u.user").write_text("".join(f"{user}|30|F|artist|0\n" for user in users))
    (folder / "u.item").write_text("".join(f"{item}|Film||||1{'|0' * 18}\n" for item in items))
    return folder


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["movielens.py", *map(str, arguments)])
    monkeypatch.setattr(movielens, "SECONDS_PER_TIMING", 0.001)
    movielens.main()


def test_streaming(folder, tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    options = "--data", folder, "--capacities", 8, 5000, "--plot", tmp_path / "auc.png"
    monkeypatch.setattr(sys, "argv", ["movielens_stream.py", *map(str, options)])
    import_example("movielens_stream").main()
    lines = capsys.readouterr().out.split("\n\n")[1].replace(",", "").splitlines()[1:]
    (_, rows, auc), (_, all_rows, best), _, (_, admitted, close) = (
        map(float, line.split()[1:4]) for line in lines
    )
    assert rows == 8 and admitted < all_rows
    assert min(best, close) > 0.9 > auc
    assert (tmp_path / "auc.png").read_bytes().startswith(b"\x89PNG")


def tables_in(output):
    """The rows of the quantized versions' table, and of the served models'."""
    _, versions, _, served = output.strip().split("\n\n")
    return [[line.split() for line in table.splitlines()[1:]] for table in (versions, served)]


@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [
        *((name, "fp32") for name in movielens.OPTIMIZERS),
        *(("rowwise_adagrad", name) for name in movielens.PRECISIONS[1:]),
    ],
)
def test_learns_and_quantizing_keeps_it(folder, optimizer, precision, monkeypatch, capsys):
    options = ("--optimizer", optimizer, "--precision", precision, "--epochs", 4)
    run(monkeypatch, "--data", folder, *options)
    rows, (eager, optimized) = tables_in(capsys.readouterr().out)
    assert [row[0] for row in rows] == [precision.upper(), "INT8", "INT4"]
    assert [row[-1] for row in rows] == ["FP32", "INT8", "INT8"]
    (trained, int8, int4), sizes = ([float(row[i]) for row in rows] for i in (1, 2))
    # Only the ids tell who likes what, so this needs the tables.
    assert trained > 0.85
    assert abs(int8 - trained) < 0.005 and abs(int4 - trained) < 0.005
    assert float(eager[1]) == trained and abs(float(optimized[1]) - trained) < 0.005
    table_rows = 40 + 30 + 1 + 19 + 30
    assert sizes[1:] == pytest.approx([table_rows * 20 / 1024, table_rows * 12 / 1024], abs=0.5)


def test_training_on_an_ssd_reaches_the_same_auc(folder, monkeypatch, capsys):
    aucs = []
    for storage in "memory", "ssd":
        run(monkeypatch, "--data", folder, "--storage", storage, "--epochs", 2)
        aucs.append([row[1] for row in tables_in(capsys.readouterr().out)[0]])
    assert aucs[0] == aucs[1] and float(aucs[0][0]) > 0.7


def test_the_saved_model_gives_the_scores_in_the_saved_request(folder, tmp_path, monkeypatch):
    run(monkeypatch, "--data", folder, "--epochs", 1, "--save", tmp_path)
    lines = map(str.split, (tmp_path / "request.txt").read_text().splitlines())
    dense, indices, lengths, scores = (torch.tensor([*map(float, line[1:])]) for line in lines)
    batch = movielens.Batch(dense.view(len(scores), -1), indices.long(), lengths.long(), None)
    assert torch.equal(deploy.load(tmp_path / "model.fbg")(batch), scores)


def test_auc_counts_a_tie_as_half():
    scores, labels = torch.tensor([0.1, 0.4, 0.4, 0.9]), torch.tensor([0, 0, 1, 1])
    assert movielens.auc(scores, labels) == 3.5 / 4


def test_missing_data_ends_with_a_message(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=r"holds no u\.data"):
        run(monkeypatch, "--data", tmp_path)


def test_the_sequential_model_learns_as_in_plain_pytorch(folder, tmp_path, monkeypatch, capsys):
    """Each user watches a few films in a row, from a different first one."""
    for name in "u.user", "u.item":
        (tmp_path / name).write_bytes((folder / name).read_bytes())
    ratings = (f"{u}\t{(u + t) % 30 + 1}\t4\t{t}\n" for u in range(1, 41) for t in range(4 + u % 3))
    (tmp_path / "u.data").write_text("".join(ratings))
    monkeypatch.setattr(sys, "argv", ["", "--data", str(tmp_path), "--compare", "--epochs", "25"])
    import_example("movielens_sequential").main()
    ours, plain = ([*map(float, x.split()[1:3])] for x in capsys.readouterr().out.splitlines()[1:])
    assert ours == pytest.approx(plain, abs=0.03) and ours[1] > 0.8

"""The saved model: its version, its checksums, and a reader that no bytes can crash."""

import os
import random
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fbgemm_gpu import deploy
from fbgemm_gpu.deploy._serving.runner import NativeModel, Runner
from fbgemm_gpu.nn import DeltaStream, DynamicEmbedding
from tests.serving import everything

FIXTURE = everything.FOLDER / "model-1.fbg"
REQUEST, SCORES = everything.read_request(everything.FOLDER / "request-1.txt")
WORD = 2**64 - 1


def checksum(data):
    def mix(state, word):
        product = (state ^ word) * 0x9E3779B97F4A7C15 & WORD
        return (product << 29 | product >> 35) * 0xBF58476D1CE4E5B9 & WORD

    words, lanes, total = np.frombuffer(data, np.uint64).tolist(), list(range(1, 9)), len(data)
    whole = len(words) // 8 * 8
    for position, word in enumerate(words[:whole]):
        lanes[position % 8] = mix(lanes[position % 8], word)
    for word in words[whole:] + lanes:
        total = mix(total, word)
    return total


def parts_of(data):
    count, body = struct.unpack_from("<2Q", data, 24)
    position = len(data) - body
    for size in struct.unpack_from(f"<{count}Q", data, 40):
        yield data[position : position + size]
        position += -(-size // 64) * 64


def test_a_file_of_version_1_gives_its_scores(isa):
    served = deploy.load(FIXTURE)
    torch.testing.assert_close(served(*REQUEST), SCORES)
    kinds = {step.kind.split()[0] for step in served.steps}
    assert kinds >= {"lookup", "linear", "dots", "mix", "softmax", "normalize", "order", "pick"}


def test_a_file_that_is_cut_short_damaged_or_newer_is_refused(tmp_path):
    data, path, draw = FIXTURE.read_bytes(), tmp_path / "model.fbg", random.Random(0)
    places = [*range(200), *draw.sample(range(len(data)), 200), len(data) - 1]
    flipped = [data[:i] + bytes([data[i] ^ 1 << i % 8]) + data[i + 1 :] for i in places]
    for spoilt in [*flipped, *(data[:i] for i in places[::7]), data + bytes(64)]:
        path.write_bytes(spoilt)
        with pytest.raises(RuntimeError, match=r"model\.fbg .*(cut short|damaged)"):
            deploy.load(path)
    path.write_bytes(data[:8] + b"\2" + data[9:])
    with pytest.raises(RuntimeError, match=r"has version 2.*newer release"):
        deploy.load(path)
    with pytest.raises(RuntimeError, match="is not a file"):
        deploy.load(tmp_path)
    with pytest.raises(FileNotFoundError):
        deploy.load(tmp_path / "missing.fbg")


def test_a_large_table_is_mapped_and_checked_as_it_is_read(tmp_path):
    table, path = nn.Embedding.from_pretrained(torch.ones(2**18 + 2**10, 64)), tmp_path / "large"
    deploy.optimize(table, torch.arange(2), precision="fp32").save(path)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"spoilt")
    served = deploy.load(path)
    assert sys.platform != "linux" or str(path) in Path("/proc/self/maps").read_text()
    assert served(torch.tensor([0, 2**18])).eq(1).all()
    for use in lambda: served(torch.arange(2**17, 2**17 + 2**10)), lambda: served.save(path):
        with pytest.raises(RuntimeError, match="damaged"):
            use()


def test_saving_replaces_a_file_whole_or_not_at_all(tmp_path):
    resource, path = pytest.importorskip("resource"), tmp_path / "model.fbg"
    deploy.load(FIXTURE).save(path)
    assert path.read_bytes() == FIXTURE.read_bytes()
    path.chmod(0o600)
    old, new = deploy.load(path), deploy.optimize(nn.Linear(64, 999), torch.rand(2, 64))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 15, limits[1]))
    try:
        with pytest.raises(RuntimeError, match="could not write"):
            new.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == FIXTURE.read_bytes()
    new.save(path)
    assert deploy.load(path).steps == new.steps and path.stat().st_mode & 0o777 == 0o600
    torch.testing.assert_close(old(*REQUEST), SCORES)


def forged(words, draw):
    """Checksums stop accidents. This is what gets past them."""
    words = words.copy()
    for _ in range(draw.choice([1, 1, 1, 2, 5])):
        position, other = draw.randrange(len(words)), int(draw.choice(words))
        near = int(words[position]) + draw.choice([-16, -1, 1, 2, 16, 64])
        odd = draw.choice([0, -1, 2**26 - 1, -(2**26), 2**31, 2**63 - 1, -(2**63)])
        words[position] = np.clip(draw.choice([other, near, near, odd]), -(2**63), 2**63 - 1)
    return words[: draw.randrange(len(words))] if draw.random() < 0.02 else words


def test_fuzz_no_plan_leaves_its_memory():
    """Under scripts/sanitize each part, and each use of scratch, is a block of its own."""
    parts, draw = list(parts_of(FIXTURE.read_bytes())), random.Random(0)
    served = deploy.load(FIXTURE)
    runner, inputs, _ = served._stages[0]
    request = [served._signature.tensors(REQUEST, {})[number] for number in inputs]
    table = DynamicEmbedding(16)
    table(torch.arange(50))
    delta, answers = DeltaStream(table).export(), 0
    for _ in range(int(os.environ.get("FBGEMM_FUZZ_ROUNDS", 3000))):
        arrays = [np.frombuffer(part, np.uint8) for part in parts]
        spoilt = draw.choice([0, 0, draw.randrange(len(parts))])
        whole = arrays[spoilt][: len(arrays[spoilt]) // 8 * 8].view(np.int64)
        arrays[spoilt] = forged(whole, draw).view(np.uint8)
        try:
            model = NativeModel([torch.tensor(array) for array in arrays])
            Runner(model, runner.ports, runner.results)(*request)
            answers += 1
            model.apply("users", delta)
        except RuntimeError as error:
            assert str(error)
    assert answers > 100  # many forgeries got as far as the kernels


def test_fuzz_no_header_leaves_its_file(tmp_path):
    data, path, draw = FIXTURE.read_bytes(), tmp_path / "model.fbg", random.Random(0)
    start, opened = len(data) - struct.unpack_from("<Q", data, 32)[0], 0
    for _ in range(300):
        head = forged(np.frombuffer(data[24:start], np.int64), draw).tobytes()
        path.write_bytes(data[:16] + struct.pack("<Q", checksum(head)) + head + data[start:])
        try:
            opened += bool(NativeModel(path).description())
        except RuntimeError as error:
            assert "checksum of its header" not in str(error) or head[:16] != data[24:40]
    assert opened > 0

"""A store opens at a whole step, or says why not and stays as it is."""

import io
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fbgemm_gpu.split_embedding_configs import EmbOptimType
from tests.storage.support import assert_equal, in_memory, rows_and_states, stored, train
from tests.tbe.support import request

SHAPES, FIXTURE = [(300, 8), (40, 4)], Path(__file__).parent / "stored"
FIXTURE_SHAPES = [(12, 8), (5, 4)]
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__])


def opened(directory, shapes=SHAPES):
    return stored(shapes, directory, optimizer=EmbOptimType.ADAM, ssd_rocksdb_write_buffer_size=1)


def take_step(module, number):
    torch.manual_seed(number)
    train(module, [request(module, 20)])


def files_of(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_is_at_a_whole_step(directory, plain, least):
    module = opened(directory)
    assert module.step >= least
    while plain.step < module.step:
        take_step(plain, plain.step)
    assert_equal(rows_and_states(module), rows_and_states(plain))
    module.close()


@pytest.fixture
def plain(tmp_path):
    """The twin in memory of a store in `tmp_path` that has taken two steps."""
    module = opened(tmp_path)
    twin = in_memory(module)
    for number in range(2):
        take_step(module, number), take_step(twin, number)
    module.flush()
    module.close()
    return twin


def train_for_ever(directory, pipe):
    torch.set_num_threads(1)
    module = opened(directory)
    while True:
        take_step(module, module.step)
        if module.step % 3 == 0:
            module.flush()
            pipe.send(module.step)


def test_killed_at_random_moments(tmp_path, plain):
    for delay in random.Random(0).sample(range(80), 6):
        ours, theirs = PROCESSES.Pipe()
        process = PROCESSES.Process(target=train_for_ever, args=(tmp_path, theirs), daemon=True)
        process.start()
        assert ours.poll(120)
        with pytest.raises(RuntimeError, match="is locked"):
            opened(tmp_path)
        time.sleep(delay / 1000)
        process.kill()
        process.join()
        while ours.poll():
            flushed = ours.recv()
        assert_is_at_a_whole_step(tmp_path, plain, flushed)


def train_without_room(directory, pipe):
    module = opened(directory)
    sys.stderr = io.StringIO()  # pytest's is a file, and the commit at the end reports its failure
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    take_step(module, 2)
    for _ in range(2):
        with pytest.raises(RuntimeError) as error:
            module.flush()
        pipe.send(str(error.value))


def test_full_disk(tmp_path, plain):
    ours, theirs = PROCESSES.Pipe()
    process = PROCESSES.Process(target=train_without_room, args=(tmp_path, theirs), daemon=True)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert all("cannot be written" in ours.recv() for _ in range(2))
    assert_is_at_a_whole_step(tmp_path, plain, 2)
    assert plain.step == 2


def test_second_writer(tmp_path, plain):
    first = opened(tmp_path)
    with pytest.raises(RuntimeError, match="is locked"):
        opened(tmp_path)
    assert_equal(rows_and_states(first), rows_and_states(plain))
    assert stored([(5, 4)], tmp_path, table_names=["other"]).step == 0


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("pattern", ["store.json", "MANIFEST-*", "*.sst"])
@pytest.mark.parametrize("harm", [cut, flip, Path.unlink])
def test_damaged_store(tmp_path, plain, pattern, harm):
    harm(next(tmp_path.rglob(pattern)))
    before = files_of(tmp_path)
    with pytest.raises(RuntimeError, match="is damaged"):
        rows_and_states(opened(tmp_path))
    assert files_of(tmp_path).items() >= before.items()


def test_other_tables_or_a_newer_format(tmp_path, plain):
    before = files_of(tmp_path)
    with pytest.raises(
        RuntimeError, match=r"has dimensions \[8, 4\], but this module has \[8, 8\]"
    ):
        opened(tmp_path, [(300, 8), (40, 8)])
    with pytest.raises(RuntimeError, match="has optimizer ADAM"):
        stored(SHAPES, tmp_path)
    assert files_of(tmp_path) == before
    head = next(tmp_path.rglob("store.json"))
    head.write_text(json.dumps({"format": 3}))
    with pytest.raises(RuntimeError, match="has format 3"):
        opened(tmp_path)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=4,
)


def places_in(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def spoilt(text, data):
    """Other bytes, or other fields with or without a checksum that fits."""
    if data.draw(st.booleans()):
        start, length = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 20))
        patch = data.draw(st.binary(max_size=4) | st.just(b"[" * 100_000))
        return text[:start] + patch + text[start + length :]
    stamped = json.loads(text)
    holder, key = data.draw(st.sampled_from(list(places_in(stamped))))
    holder[key] = data.draw(JSON)
    if data.draw(st.booleans()):
        del holder[key]
    if data.draw(st.integers(0, 3)):
        content = json.dumps(stamped.get("content"), sort_keys=True)
        stamped["checksum"] = zlib.crc32(content.encode())
    return json.dumps(stamped).encode()


@settings(max_examples=200)
@given(st.data())
def test_any_head_opens_or_is_refused_and_left(tmp_path, data):
    directory = tmp_path / "copy"
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(FIXTURE / "format-1", directory)
    head = next(directory.rglob("store.json"))
    head.write_bytes(spoilt(head.read_bytes(), data))
    before = files_of(directory)
    try:
        module = opened(directory, FIXTURE_SHAPES)
    except OSError as error:
        assert isinstance(error, RuntimeError) and str(directory) in str(error)
        assert "cannot be opened" not in str(
            error
        )  # which would be an error that we did not expect
    else:
        assert [len(table) for table in module.debug_split_embedding_weights()] == [12, 5]
        module.close()
    assert files_of(directory) == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_head_that_an_editor_saved_still_opens(tmp_path, plain, encoding):
    head = next(tmp_path.rglob("store.json"))
    text = json.dumps(json.loads(head.read_text()), indent=2, sort_keys=True)
    head.write_text(text, encoding, newline="\r\n")
    assert_is_at_a_whole_step(tmp_path, plain, 2)


def test_old_head_destroys_no_commit(tmp_path):
    module = opened(tmp_path)
    head = next(tmp_path.rglob("store.json"))
    old = head.read_bytes()
    for number in range(2):
        take_step(module, number)
        module.flush()
    module.close()
    head.write_bytes(old)
    before = files_of(tmp_path)
    with pytest.raises(RuntimeError, match="is older than commit-2"):
        opened(tmp_path)
    with pytest.raises(RuntimeError, match="give the directory that holds it"):
        opened(head.parent)
    assert files_of(tmp_path) == before


def test_first_format_still_opens(tmp_path):
    shutil.copytree(FIXTURE / "format-1", tmp_path, dirs_exist_ok=True)
    module = opened(tmp_path, FIXTURE_SHAPES)
    expected, table = torch.load(FIXTURE / "format-1.pt", weights_only=False)
    assert module.step == 1
    assert_equal(rows_and_states(module), expected)
    assert_equal(table.full_tensor(), expected[1])


def train_and_end(directory, kept):
    kept.append(module := opened(directory))
    module.itself = [module]
    take_step(module, 2)


def test_end_of_a_worker_commits(tmp_path, plain):
    process = PROCESSES.Process(target=train_and_end, args=(tmp_path, []))
    process.start()
    process.join()
    assert_is_at_a_whole_step(tmp_path, plain, 3)


ENDS_BADLY = """
import os, sys
from tests.storage.test_durability import opened, take_step
take_step(module := opened(sys.argv[1]), 2)
if not os.fork():
    sys.exit(7)
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
raise KeyError("the end")
"""


def test_end_of_the_program_commits_and_that_of_its_child_does_not_hang(tmp_path, plain):
    command, root = [sys.executable, "-c", ENDS_BADLY, tmp_path], Path(__file__).parents[2]
    ended = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert ended.stderr.endswith("KeyError: 'the end'\n")
    assert_is_at_a_whole_step(tmp_path, plain, 3)


def test_every_file_is_synced_before_it_is_named(tmp_path, monkeypatch):
    module, synced, sync = opened(tmp_path), set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), sync(file)))
    take_step(module, 0)
    kept = module.create_rocksdb_hard_link_snapshot()
    (commit,) = kept.parent.glob("commit-*")
    assert (commit / "rocksdict-config.json").exists()
    assert {path.stat().st_ino for own in (commit, kept) for path in own.rglob("*")} <= synced


def test_reopened_store_keeps_its_filters(tmp_path, plain):
    module = opened(tmp_path)
    take_step(module, 2)
    module.close()
    (options,) = tmp_path.rglob("OPTIONS-*")
    assert "filter_policy=bloomfilter" in options.read_text()


def test_a_slow_flush_waits_without_the_gil(tmp_path):
    module, ids = stored([(10**6, 64)], tmp_path, ssd_rate_limit_mbps=2), torch.arange(2000)
    store, unwritten = module._rows.store, []
    rows = store._database.rows

    def flush(wait=True):
        names = "num-entries-active-mem-table", "num-immutable-mem-table"
        unwritten.extend(rows.property_int_value(f"rocksdb.{name}") for name in names if wait)
        rows.flush(wait)

    module(ids, torch.tensor([0, len(ids)])).sum().backward()
    module.clear_cache()
    with mock.patch.object(store._database, "rows", mock.Mock(wraps=rows, flush=flush)):
        store._flush()
    assert unwritten == [0, 0]


def test_ascending_ids_leave_few_files(tmp_path):
    module = stored([(10**6, 4)], tmp_path)
    for number in range(45):
        module(torch.arange(5) + 5 * number, torch.tensor([0, 5])).sum().backward()
        module.flush()
    assert len(list(tmp_path.glob("*/commit-*/*.sst"))) < 30


def test_a_write_that_fails_is_made_later(tmp_path, plain, monkeypatch):
    module, number = opened(tmp_path), 2
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no room"):
        patch.setattr(module._rows.store, "write", mock.Mock(side_effect=OSError("no room")))
        for number in range(2, 9):
            take_step(module, number)
    take_step(module, number)
    module.close()
    assert_is_at_a_whole_step(tmp_path, plain, number + 1)


def test_commas_part_directories(tmp_path, plain):
    assert opened(f"{tmp_path}/a,{tmp_path},{tmp_path}/b").step == 2
    opened(f"{tmp_path}/a,{tmp_path}/b").close()
    assert len(list(tmp_path.glob("[ab]/embedding-store"))) == 1

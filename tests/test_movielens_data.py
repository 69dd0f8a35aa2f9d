import zipfile

import pytest
import torch

from tests.examples import import_example

data = import_example("movielens_data")

FLAGS = ["0|1|0|0|0|1" + "|0" * 13, "1" + "|0" * 18]
FILES = {
    "u.data": "7\t20\t5\t300\n7\t10\t3\t100\n9\t10\t4\t200\n",
    "u.user": "7|24|M|writer|85711\n9|53|F|artist|T8H1N\n",
    "u.item": f"10|Misérables, Les|01-Jan-1995||http://a|{FLAGS[0]}\n20|unknown||||{FLAGS[1]}\n",
}


def write(folder, save=lambda text: text.encode("latin-1"), **changed):
    for name, text in FILES.items():
        (folder / name).write_bytes(save(changed.get(name[2:], text)))
    return folder


def assert_is_the_sample(samples):
    assert samples.table_rows == {"user": 2, "item": 2, "occupation": 2, "genres": 19, "history": 2}
    batch = samples.as_batch()
    assert batch.labels.tolist() == [0, 1, 1]
    assert batch.lengths.view(5, 3).tolist() == [[1, 1, 1]] * 3 + [[2, 2, 1], [0, 0, 1]]
    assert batch.indices.tolist() == [0, 1, 0, 0, 0, 1, 1, 0, 1, 1, 5, 1, 5, 0, 0]
    assert batch.offsets[[0, -1]].tolist() == [0, 15]
    torch.testing.assert_close(batch.dense, torch.tensor([[0.24, 0], [0.53, 1], [0.24, 0]]))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("latin-1"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
    ],
    ids=["grouplens", "bom", "windows", "old-mac"],
)
def test_reads_files_as_users_save_them(tmp_path, save):
    assert_is_the_sample(data.load(write(tmp_path, save)))


def test_a_header_says_which_column_is_which(tmp_path):
    ratings = "movieId\tUser ID\ttimestamp\trating\n20\t7\t300\t5\n10\t7\t100\t3\n10\t9\t200\t4.0\n"
    users = "occupation|gender|age|user_id\nwriter|M|24|7\nartist|F|53|9\n"
    assert_is_the_sample(data.load(write(tmp_path, data=ratings, user=users)))


@pytest.mark.parametrize(
    "save", [lambda text: text.encode("utf-16"), lambda text: text.replace("|", ";").encode()]
)
def test_names_the_form_that_a_file_must_have(tmp_path, save):
    with pytest.raises(
        data.DataError, match=r"u\.user, line 1: .*UTF-8 or Latin-1 text, with '\|'"
    ):
        data.load(write(tmp_path, save))


def test_reads_the_zip_as_downloaded(tmp_path):
    with zipfile.ZipFile(tmp_path / "ml-100k.zip", "w") as archive:
        for name, text in FILES.items():
            archive.writestr(f"ml-100k/{name}", text.encode("latin-1"))
    assert_is_the_sample(data.load(tmp_path / "ml-100k.zip"))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"data": "n/a\t10\t3\t100\n7\t10\t3\t100\n"}, "u.data, line 1: the user id .* 'n/a'"),
        ({"data": "7\t10\t3\t100\n7\t10\t3.5\t100\n"}, "line 2: the rating .* '3.5'"),
        ({"data": "7\t10\t9\t100\n"}, "the rating must be from 1 to 5, not 9"),
        ({"data": "7\t11\t3\t100\n"}, "item 11 is not in u.item"),
        ({"data": "7\t10\t3\t100\n7\t1"}, "line 2: it has 2 columns, not 4"),
        ({"data": "user id\titem id\tstars\ttimestamp\n7\t10\t3\t1\n"}, "no column 'rating'"),
        ({"data": "user id\tuser id\trating\ttimestamp\n"}, "names a column twice"),
        ({"user": ""}, "u.user has no rows"),
        ({"user": FILES["u.user"] + "7|25|M|writer|1\n"}, "user 7 is listed twice"),
        ({"item": "10|Title|0|1\n"}, "u.item, line 1: it has 4 columns, not 24"),
    ],
)
def test_names_what_is_wrong_with_a_file(tmp_path, changed, message):
    with pytest.raises(data.DataError, match=message):
        data.load(write(tmp_path, **changed))


def test_names_what_is_missing(tmp_path):
    with pytest.raises(data.DataError, match="does not exist"):
        data.load(tmp_path / "absent")
    with pytest.raises(data.DataError, match=r"holds no u\.data"):
        data.load(tmp_path)
    (write(tmp_path) / "u.item").unlink()
    with pytest.raises(data.DataError, match=r"u\.item cannot be read"):
        data.load(tmp_path)


def test_a_damaged_cache_is_fetched_again_and_a_failure_says_what_to_do(tmp_path, monkeypatch):
    (tmp_path / "fbgemm-gpu").mkdir()
    (tmp_path / "fbgemm-gpu" / data.WHEEL_NAME).write_bytes(b"cut short")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(data.DataError, match=r"pip could not fetch.*GroupLens"):
        data.load()


def test_split_and_batches_cover_each_sample_once(tmp_path):
    train, test = data.load(write(tmp_path)).split(1 / 3)
    batches = [*train.batches(1), test.as_batch()]
    assert sorted(batch.indices[:2].tolist() for batch in batches) == [[0, 0], [0, 1], [1, 0]]

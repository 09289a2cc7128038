"""Data as people save it: what is read equals what was written, or the cause is named."""

import gzip
import io
import struct
import urllib.error
import zipfile

import keras
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.datasets import load_digits

from bwkeras._experiments import UserError
from bwkeras._experiments.datasets import dataset, load

X = np.random.default_rng(0).integers(0, 256, (30, 4, 5), dtype=np.uint8)
Y = np.arange(30) % 3
SPLIT = {"x_train": X[:21], "y_train": Y[:21], "x_test": X[21:], "y_test": Y[21:]}


def assert_is_split(data):
    found = (data.train.x, data.train.y, data.test.x, data.test.y)
    for array, expected in zip(found, SPLIT.values(), strict=True):
        assert_array_equal(array, expected)


def refused(source, message, **options):
    with pytest.raises(UserError, match=message):
        load(str(source), **options)


def test_unknown_sources(tmp_path):
    refused(tmp_path / "absent", "not an existing path, nor one of digits, mnist")
    refused("", "not an existing path")
    refused(tmp_path, "no IDX files, and no folder per class")
    (tmp_path / "table.csv").write_text("1,2")
    refused(tmp_path / "table.csv", "not an .npz file")
    refused("digits", "--image-size applies only", image_size=8)


def test_one_hot_labels_with_other_columns_are_refused(tmp_path):
    # As `get_dummies` encodes a test set that has only the last two classes.
    labels = {"y_train": np.eye(3)[Y[:21]], "y_test": np.eye(2)[Y[21:] % 2]}
    np.savez(tmp_path / "data.npz", **SPLIT | labels)
    refused(tmp_path / "data.npz", "training labels have 3 columns, but the test labels 2")


class TestNamed:
    def test_digits_are_partitioned(self):
        data, digits = load("Digits"), load_digits()
        found = [
            (*x.ravel(), y)
            for part in (data.train, data.test)
            for x, y in zip(part.x, part.y, strict=True)
        ]
        expected = [(*x, y) for x, y in zip(digits.data, digits.target, strict=True)]
        assert sorted(found) == sorted(expected)
        assert len(data.test) == pytest.approx(0.2 * 1797, abs=5)

    @pytest.mark.parametrize(
        "name", ["mnist", "fashion-mnist", "fashion_mnist", "cifar10", "cifar100"]
    )
    def test_keras_datasets(self, name, monkeypatch):
        # CIFAR-10's labels come as a column.
        arrays = (X[:21], Y[:21, None]), (X[21:], Y[21:, None])
        module = getattr(keras.datasets, name.replace("-", "_"))
        monkeypatch.setattr(module, "load_data", lambda: arrays)
        assert_is_split(load(name))

    def test_failed_download(self, tmp_path, monkeypatch):
        def offline(*args):
            raise urllib.error.URLError("no route")

        monkeypatch.setattr("keras.src.backend.config.keras_home", lambda: str(tmp_path))
        monkeypatch.setattr("keras.src.utils.file_utils.urlretrieve", offline)
        refused("mnist", "could not download mnist .*no route.*local copy")


def idx_bytes(array, code=0x08, dtype="u1"):
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(dtype).tobytes()


def write_idx(folder, pattern="{part}-{content}-idx{rank}-ubyte", test="t10k"):
    paths = []
    for key, array in SPLIT.items():
        name = pattern.format(
            part="train" if key.endswith("train") else test,
            content="images" if key.startswith("x") else "labels",
            rank=array.ndim,
        )
        encode = gzip.compress if name.lower().endswith(".gz") else bytes
        paths.append(folder / name)
        paths[-1].write_bytes(encode(idx_bytes(array)))
    return paths


class TestIdx:
    @pytest.mark.parametrize(
        ("pattern", "test"),
        [
            ("{part}-{content}-idx{rank}-ubyte", "t10k"),
            ("{part}-{content}-idx{rank}-ubyte.gz", "t10k"),
            ("{part}-{content}.idx{rank}-ubyte", "t10k"),
            ("emnist-digits-{part}-{content}-idx{rank}-ubyte.gz", "test"),
            ("{part}_{content}.IDX.GZ", "Test"),
        ],
    )
    def test_spellings(self, tmp_path, pattern, test):
        write_idx(tmp_path, pattern, test)
        assert_is_split(load(str(tmp_path)))

    def test_unpacked_twins_and_resource_forks(self, tmp_path):
        write_idx(tmp_path, "{part}-{content}.idx{rank}-ubyte")
        write_idx(tmp_path, "{part}-{content}-idx{rank}-ubyte.gz")
        (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"fork")
        assert_is_split(load(str(tmp_path)))

    @pytest.mark.parametrize(("code", "dtype"), [(0x0B, ">i2"), (0x0C, ">i4"), (0x0D, ">f4")])
    def test_big_endian_types(self, tmp_path, code, dtype):
        for path, array in zip(write_idx(tmp_path), SPLIT.values(), strict=True):
            path.write_bytes(idx_bytes(array, code, dtype))
        assert_is_split(load(str(tmp_path)))

    def test_training_files_alone_are_split(self, tmp_path):
        for path in write_idx(tmp_path)[2:]:
            path.unlink()
        data = load(str(tmp_path))
        assert (len(data.train), len(data.test)) == (18, 3)

    def test_other_data_beside_them_is_noted(self, tmp_path):
        write_idx(tmp_path)[0].with_name("valid-images-idx3-ubyte").write_bytes(idx_bytes(X))
        assert load(str(tmp_path)).notes == ("these are not used: valid-images-idx3-ubyte",)

    def test_missing_file(self, tmp_path):
        write_idx(tmp_path)[3].unlink()
        refused(tmp_path, "test labels is missing, such as test-labels-idx1-ubyte")

    def test_two_sets(self, tmp_path):
        write_idx(tmp_path, "digits-{part}-{content}")
        write_idx(tmp_path, "letters-{part}-{content}")
        refused(tmp_path, "several files hold train images")

    @pytest.mark.parametrize(
        ("suffix", "damage", "message"),
        [
            ("", lambda data: b"", "truncated.*4 bytes"),
            ("", lambda data: data[:9], "truncated.*12 bytes"),
            ("", lambda data: data[:-1], r"truncated.*size 419 into shape \(21,4,5\)"),
            ("", lambda data: data + b"\0", r"damaged.*size 421 into shape \(21,4,5\)"),
            ("", lambda data: b"<html>Not found</html>", "not an IDX file"),
            ("", gzip.compress, "must end in .gz"),
            ("", lambda data: data[:4] + struct.pack(">3I", 2**31, 28, 28), "limit is 4 GiB"),
            ("", lambda data: struct.pack(">HBB4I", 0, 8, 4, 0, *[2**32 - 1] * 3), "damaged"),
            (".gz", lambda data: data[:100], "truncated"),
            (".gz", lambda data: data[:-8] + bytes(8), "CRC check failed"),
            (".gz", gzip.decompress, "Not a gzipped file"),
        ],
    )
    def test_damage(self, tmp_path, suffix, damage, message):
        path = write_idx(tmp_path, "{part}-{content}" + suffix)[0]
        path.write_bytes(damage(path.read_bytes()))
        refused(tmp_path, f"train-images.*{message}")


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return str(tmp_path / "data.npz")

    return save


def with_value(array, value):
    array = array.astype(float)
    array[7] = value
    return array


class TestNpz:
    def test_keys_in_any_case(self, npz):
        data = load(npz(**{key.capitalize(): array for key, array in SPLIT.items()}, x_val=X))
        assert_is_split(data)
        assert data.notes == ("these arrays are not used: x_val",)

    @pytest.mark.parametrize(
        ("y", "classes"),
        [
            (np.array([-1, 7, 1000])[Y], [-1, 7, 1000]),
            (np.array(["cat", "dog", "émeu"])[Y], ["cat", "dog", "émeu"]),
            (np.array([b"a", b"b", b"c"])[Y], ["a", "b", "c"]),
            (Y[:, None] + 1.0, [1, 2, 3]),
            (np.eye(3)[Y], [0, 1, 2]),
            (np.eye(5, dtype=bool)[2 * Y], [0, 2, 4]),
        ],
    )
    def test_label_forms(self, npz, y, classes):
        data = load(npz(**SPLIT | {"y_train": y[:21], "y_test": y[21:]}))
        assert_is_split(data)
        assert data.classes == classes

    def test_a_class_absent_from_the_test_set_keeps_the_numbering(self, npz):
        data = load(npz(x_train=X, y_train=10 * Y, x_test=X[:2], y_test=[20, 10]))
        assert data.test.y.tolist() == [2, 1]

    @pytest.mark.parametrize("keys", [("X", "y"), ("x_train", "y_train")])
    def test_split_is_stratified_disjoint_and_seeded(self, npz, keys):
        y = np.repeat([0, 1, 2], [80, 20, 1])
        path = npz(**dict(zip(keys, (np.arange(101), y), strict=True)))
        data = load(path, seed=1)
        assert np.bincount(data.test.y).tolist() == [16, 4]
        assert sorted([*data.train.x[:, 0], *data.test.x[:, 0]]) == list(range(101))
        assert_array_equal(data.train.y, y[data.train.x[:, 0]])
        assert_array_equal(load(path, seed=1).test.x, data.test.x)
        assert not np.array_equal(load(path, seed=2).test.x, data.test.x)

    @pytest.mark.parametrize(
        ("arrays", "message"),
        [
            ({"images": X, "labels": Y}, "or x and y; found images, labels"),
            ({"x_train": X, "y_train": Y, "x_test": X}, "found x_train, y_train, x_test$"),
            ({"x": X, "y": Y[1:]}, "30 training inputs but 29 labels"),
            ({"x": X[:0], "y": Y[:0]}, "inputs are empty"),
            ({"x": 1, "y": 2}, "not single values"),
            ({"x": X, "y": 0 * Y}, "only one class"),
            ({"x": X[:4], "y": Y[:4]}, "too few samples"),
            ({"x": with_value(X, np.nan), "y": Y}, "input at index 7 holds NaN"),
            ({"x": with_value(X, -np.inf), "y": Y}, "input at index 7 holds NaN, infinity"),
            ({"x": with_value(X, 1e300), "y": Y}, "index 7 .* too large for float32"),
            ({"x": X.astype(str), "y": Y}, "must be real numbers"),
            ({"x": X, "y": with_value(Y, np.nan)}, "label at index 7 is nan"),
            ({"x": X, "y": with_value(Y, 0.5)}, "label at index 7 is 0.5"),
            ({"x": X, "y": Y + 0j}, "integers or strings"),
            ({"x": X, "y": np.ones((30, 3))}, "not one-hot"),
            ({"x": X, "y": Y.astype(object)}, "y holds Python objects, which are never unpickled"),
            ({"x": np.zeros(10_001), "y": np.arange(10_001)}, "10,001 classes"),
            ({"x": np.zeros((1, 2**18 + 1), bool), "y": [0]}, "262,145 values"),
            (SPLIT | {"x_test": X[21:, :2]}, r"shape \(4, 5\), but test samples \(2, 5\)"),
            (SPLIT | {"y_test": Y[21:] + 1}, "test class 3 has no training samples"),
            (SPLIT | {"y_test": Y[21:].astype(str)}, "test class '0' has no training samples"),
        ],
    )
    def test_bad_arrays(self, npz, arrays, message):
        refused(npz(**arrays), f"data.npz: .*{message}")

    @pytest.mark.parametrize(
        "damage",
        [lambda data: b"", lambda data: data[:300], lambda data: data[:300] + b"??" + data[302:]],
    )
    def test_damaged_archive(self, npz, tmp_path, damage):
        path = tmp_path / npz(x=X, y=Y)
        path.write_bytes(damage(path.read_bytes()))
        refused(path, "truncated, damaged or not written by numpy.savez")

    def test_names_that_differ_only_in_case(self, npz):
        data = load(npz(x=X, y=Y, Y=Y + 7))
        assert (data.classes, data.notes[0]) == ([0, 1, 2], "these arrays are not used: Y")
        refused(npz(X_train=X, X_TRAIN=X, y_train=Y), "could each be x_train")

    def test_accents_stored_either_way_are_one_class(self, npz):
        assert load(npz(x=X, y=np.array(["\u00e9", "e\u0301", "z"])[Y])).classes == ["z", "\u00e9"]

    @pytest.mark.parametrize(("offset", "value"), [(10, 9), (8, 1)], ids=["Deflate64", "password"])
    def test_an_archive_that_cannot_be_unpacked(self, npz, tmp_path, offset, value):
        path = tmp_path / npz(x=X, y=Y)
        data = bytearray(path.read_bytes())
        data[data.index(b"PK\x01\x02") + offset] = value  # in the archive's directory
        path.write_bytes(data)
        refused(path, "cannot unpack it .* save it again")

    def test_a_shape_beyond_any_integer(self, tmp_path):
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**70,)}
        np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
        with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
            for name in ("x.npy", "y.npy"):
                archive.writestr(name, buffer.getvalue())
        refused(tmp_path / "data.npz", "cannot read the array x")

    def test_truncated_member(self, tmp_path):
        np.save(buffer := io.BytesIO(), X)
        with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
            archive.writestr("x.npy", buffer.getvalue()[:-1])
            archive.writestr("y.npy", b"")
        refused(tmp_path / "data.npz", "cannot read the array x")

    def test_size_is_checked_before_reading(self, npz, monkeypatch):
        path = npz(x=X, y=Y)
        monkeypatch.setattr(dataset, "MAX_BYTES", X.nbytes)
        monkeypatch.delattr(np.lib.format, "read_array")
        refused(path, "the arrays would take")


def test_a_name_with_a_tilde_that_is_no_user():
    with pytest.raises(UserError, match="is not an existing path"):
        load("~no-such-user.npz")


@pytest.mark.parametrize("scaled", ["x_train", "x_test"])
def test_splits_of_which_only_one_was_scaled_are_refused(rng, tmp_path, scaled):
    x, y = rng.integers(256, size=(20, 4, 4), dtype="uint8"), np.arange(20) % 2
    arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    np.savez(tmp_path / "data.npz", **{**arrays, scaled: x / 255})
    refused(tmp_path / "data.npz", "scale both alike")

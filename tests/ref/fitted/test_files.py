"""Saving a transform, and refusing files that are not one."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bwref
from bwref import WhiteningTransform
from tests.support import fitted_oracle as reference
from tests.support.fitted_oracle import METHODS, skewed
from tests.support.oracle import assert_close


@pytest.fixture
def x(rng):
    return skewed(rng, 30, 6)


@pytest.fixture
def path(x, tmp_path):
    bwref.fit_whitening(x).save(path := tmp_path / "transform.npz")
    return path


def assert_survives(transform, path):
    transform.save(path)
    loaded = WhiteningTransform.load(path)
    np.testing.assert_equal(loaded.__getstate__(), transform.__getstate__())
    return loaded


@pytest.mark.parametrize("method", METHODS)
def test_every_field_survives(x, path, method):
    settings = {"epsilon": 0.1, "ddof": 1, "shrinkage": 0.2}
    loaded = assert_survives(bwref.fit_whitening(x, method, **settings), path)
    assert_close(loaded.apply(x), reference.whiten(x, x, method, **settings), 1e-9)
    for data, others in [
        (x[:3], {}),
        (x[:4, [0, 0, 1, 2, 3, 4]] * [1e8, 3e7, 1, 1, 1, 1], {}),
        (0 * x, {}),
        (x, {"shrinkage": "ledoit-wolf"}),
        (x, {"n_components": 2, "center": False}),
        (x[:3], {"n_components": 5}),
        (x.reshape(15, 2, 3, 2), {"axis": (1, 2), "n_components": 0.9}),
    ]:
        assert_survives(bwref.fit_whitening(data, method, **others), path)


@pytest.mark.parametrize("convert", [jnp.asarray, torch.asarray], ids=["jax", "torch"])
def test_other_libraries(x, path, convert):
    given = convert(np.float32(x))
    y = assert_survives(bwref.fit_whitening(given), str(path)).apply(given)
    assert type(y) is type(given)
    assert_close(y, reference.whiten(x, x, "zca"), 1e-5)


def test_numpy_alone_can_apply_it(x, path):
    with np.load(path, allow_pickle=False) as file:
        y = (x - file["mean"]) @ file["whitening_matrix"]
        assert json.loads(str(file["header"]))["format"] == 2
    assert_close(y, reference.whiten(x, x, "zca"), 1e-9)


def test_a_failed_save_keeps_the_earlier_file(x, path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        bwref.fit_whitening(x, "pca").save(path)
    with pytest.raises(ValueError, match="an ordinary file"):
        bwref.fit_whitening(x).save(path.parent)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_links_and_permissions(x, path):
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    bwref.fit_whitening(x, "pca").save(link)
    assert WhiteningTransform.load(path).method == "pca"
    assert path.stat().st_mode & 0o777 == 0o600


def test_no_damaged_byte_changes_the_result(path):
    content, expected = path.read_bytes(), WhiteningTransform.load(path).__getstate__()
    messages = []
    for index in range(0, len(content), 23):
        flipped = content[:index] + bytes([content[index] ^ 0x41]) + content[index + 1 :]
        for damaged in (flipped, content[:index]):
            path.write_bytes(damaged)
            try:
                np.testing.assert_equal(WhiteningTransform.load(path).__getstate__(), expected)
            except ValueError as error:
                messages.append(str(error))
    assert all(message.startswith(f"Cannot load {path}") for message in messages)
    assert len(messages) > 1.7 * len(content) / 23  # Dates and the like may change.


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"format": 3, "options": None}, {}, "format 3.*Upgrade"),
        ({"kind": "other"}, {}, "not written by"),
        ({"options": {"method": "white"}}, {}, "`method`"),
        ({"feature_shape": [10**12]}, {}, "`mean` must hold"),
        ({"trailing_axes": 10**12}, {}, "`trailing_axes`"),
        ({"rank": 7}, {}, "`rank`"),
        ({"count": "many"}, {}, "`count`"),
        ({"notes": "a" * 10**5}, {}, "`header` is too large"),
        ({}, {"mean": np.full(6, np.nan)}, "`mean` must hold finite"),
        ({}, {"mean": np.zeros(6, complex)}, "`mean` must hold finite"),
        ({}, {"mean": np.zeros(6, object)}, "Cannot load"),
        ({}, {"coloring_matrix": np.eye(5)}, "`coloring_matrix` must hold"),
    ],
)
def test_wrong_contents_are_refused(path, header, arrays, message):
    with np.load(path) as file:
        members = dict(file)
    members["header"] = json.dumps(json.loads(str(members["header"])) | header)
    np.savez(path, **members | arrays)
    with pytest.raises(ValueError, match=message):
        WhiteningTransform.load(path)


def test_an_array_that_claims_terabytes_is_refused(path):
    with zipfile.ZipFile(path) as archive:
        header = archive.read("header.npy")
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    np.lib.format.write_array_header_1_0(mean := io.BytesIO(), claim)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.npy", header)
        archive.writestr("mean.npy", mean.getvalue())
    with pytest.raises(ValueError, match="Cannot load"):
        WhiteningTransform.load(path)


def test_other_files_are_refused(x, path):
    with np.load(path) as file:
        members = dict(file)
    for write, message in [
        (lambda: np.savez_compressed(path, **members), "is compressed"),
        (lambda: np.savez(path, x=x), "not written by"),
        (lambda: path.write_bytes(pickle.dumps(bwref.fit_whitening(x))), "no .npz file"),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            WhiteningTransform.load(path)
    with pytest.raises(FileNotFoundError):
        WhiteningTransform.load(path.with_name("absent"))


def test_saving_into_a_missing_folder_names_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        bwref.fit_whitening(np.eye(3)).save(path := tmp_path / "missing" / "whitening.npz")
    assert caught.value.filename == str(path)


def test_a_file_is_never_made_in_a_private_folder(tmp_path, monkeypatch):
    """On Windows it would inherit that folder's permissions."""
    modes, savez = [], np.savez

    def spy(file, **arrays):
        modes.append(Path(file.name).parent.stat().st_mode)
        savez(file, **arrays)

    monkeypatch.setattr(np, "savez", spy)
    (ordinary := tmp_path / "ordinary").mkdir()
    bwref.fit_whitening(np.eye(3)).save(ordinary / "whitening.npz")
    assert modes == [ordinary.stat().st_mode]

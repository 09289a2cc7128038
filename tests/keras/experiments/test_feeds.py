"""Augmentation, and the streamed ImageNet pipeline."""

import keras
import numpy as np
import pytest
from PIL import Image

from bwkeras._experiments import UserError
from bwkeras._experiments.datasets.feeds import EpochBatches, crop_and_flip
from bwkeras._experiments.datasets.imagenet import Streamed
from bwkeras._experiments.training import sgd

SHADES = {"cat": 40, "dog": 200}


@pytest.fixture
def folder(tmp_path):
    """Images whose red channel tells their class, and whose green one runs from left to right."""
    for part, count in (("train", 5), ("val", 2)):
        for name, shade in SHADES.items():
            (tmp_path / part / name).mkdir(parents=True)
            for index in range(count):
                pixels = np.full((64, 128, 3), (shade, 0, 20 * index), np.uint8)
                pixels[..., 1] = np.arange(128)
                Image.fromarray(pixels).save(tmp_path / part / name / f"{index}.png")
    return tmp_path


def test_crops_are_all_the_shifts_and_mirror_images(rng):
    image = rng.integers(1, 256, (8, 8, 3))
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    shifts = [padded[i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    expected = {crop.tobytes() for shift in shifts for crop in (shift, shift[:, ::-1])}
    assert {crop.tobytes() for crop in crop_and_flip(np.stack([image] * 400), rng)} == expected


def test_test_images_are_cut_from_the_centre(folder):
    [(x, y)] = Streamed(folder, 8).test_batches(16)
    np.testing.assert_allclose(x[:, 0, 0, 0], np.array([40, 200])[y], atol=1e-3)
    assert sorted(y) == [0, 0, 1, 1]
    # 56 of the 64 rows make a square over the columns from 36 to 91.
    np.testing.assert_allclose(x[0, 0, 1:-1, 1], 39 + 7 * np.arange(1, 7), atol=1e-3)


def epoch(source, number):
    batches = EpochBatches(source, number, steps=2, batch_size=4, seed=0, augment=True)
    return [np.concatenate(parts) for parts in zip(batches[0], batches[1], strict=True)]


def test_an_epoch_is_the_same_when_training_resumes(folder):
    source = Streamed(folder, 8)
    first, second = epoch(source, 1), epoch(source, 2)
    np.testing.assert_equal(second, epoch(Streamed(folder, 8), 2))
    x, y = map(np.concatenate, zip(first, second, strict=True))
    np.testing.assert_allclose(x[:, 0, 0, 0], np.array([40, 200])[y], atol=1e-3)
    assert len(np.unique(x[:8, 0, 0, ::2].round(), axis=0)) == 8
    assert set(np.sign(x[:, 0, -1, 1] - x[:, 0, 0, 1])) == {-1, 1}


def test_training_crops_have_the_usual_areas_and_ratios(tmp_path, rng):
    """Red counts the rows and green the columns, so a crop shows where it was cut."""
    pixels = np.stack([*np.indices((256, 256)), np.zeros((256, 256))], -1).astype(np.uint8)
    for name in ("train/a", "train/b", "val/a"):
        (tmp_path / name).mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / name / "0.bmp")
    x = Streamed(tmp_path, 8).inputs(np.zeros((200, 1), int), rng)
    height, width = 8 / 5 * np.abs([x[:, 6, 0, 0] - x[:, 1, 0, 0], x[:, 0, 6, 1] - x[:, 0, 1, 1]])
    area, ratio = height * width / 256**2, width / height
    assert 0.075 < area.min() < 0.12
    assert 0.85 < area.max() < 1.02
    assert 0.73 < ratio.min() < 0.8
    assert 1.25 < ratio.max() < 1.37


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_broken_jpeg_is_named_when_it_is_needed(folder, split):
    (folder / split / "dog/1.jpg").write_bytes(b"cut short")
    source = Streamed(folder, 8)
    model = keras.Sequential([source.scaling(), keras.layers.Flatten(), keras.layers.Dense(2)])
    model.build((None, *source.shape))
    with pytest.raises(UserError, match=r"dog.1\.jpg"):
        sgd.train(model, source, sgd.Regimen(1, 1, 0.0, 0), "run")


def test_any_other_broken_image_is_named_at_once(folder):
    (folder / "val/dog/1.png").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"dog.1\.png"):
        Streamed(folder, 8)

"""Folders of images as people save them."""

import struct
import unicodedata
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from bwkeras._experiments.datasets import dataset, load
from tests.keras.experiments.test_datasets import X, refused


def write_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_classes(folder, names=("cat", "dog"), size=(6, 4), mode="L"):
    """Write five flat images a class, whose grey level is 100 times its position."""
    for position, name in enumerate(names):
        for number in range(5):
            image = Image.new("L", size, 100 * position).convert(mode)
            write_image(folder / name / f"{number}.png", image)


class TestImages:
    def test_classes_and_clutter(self, tmp_path):
        write_classes(tmp_path, ["car", "plane", "train"])
        (tmp_path / "car/0.png").rename(tmp_path / "car/0.PNG")
        (tmp_path / "car/more").mkdir()
        (tmp_path / "car/1.png").rename(tmp_path / "car/more/1.png")
        for name in (".DS_Store", "car/._2.png", "car/Thumbs.db", "car/notes.txt", "README"):
            (tmp_path / name).write_text("clutter")
        for name in (".ipynb_checkpoints", "__MACOSX"):
            (tmp_path / name).mkdir()
        data = load(str(tmp_path))
        assert data.classes == ["car", "plane", "train"]
        assert (data.train.x.shape, data.test.x.shape) == ((12, 4, 6), (3, 4, 6))
        assert_array_equal(data.train.x[:, 0, 0], 100 * data.train.y)
        assert data.notes[0].startswith("skipped 2 file")  # The README and the notes
        assert data.notes[0].endswith("README")

    @pytest.mark.parametrize(
        ("train", "test"),
        [("train", "test"), ("Training", "Testing"), ("train", "val"), ("seg_train", "seg_test")],
    )
    def test_given_split(self, tmp_path, train, test):
        write_classes(tmp_path / train)
        write_classes(tmp_path / test, ["dog"])
        data = load(str(tmp_path))
        assert data.classes == ["cat", "dog"]
        assert (len(data.train), data.test.y.tolist()) == (10, [1] * 5)

    @pytest.mark.parametrize("test", ["test", "test/test"])
    def test_a_split_inside_a_folder_of_its_own_name(self, tmp_path, test):
        write_classes(tmp_path / "train/train")
        write_classes(tmp_path / test, ["dog"])
        data = load(str(tmp_path))
        assert (data.classes, data.test.y.tolist()) == (["cat", "dog"], [1] * 5)

    def test_test_folder_wins_over_validation(self, tmp_path):
        for name, classes in {"train": "ab", "val": "a", "test": "b"}.items():
            write_classes(tmp_path / name, classes)
        data = load(str(tmp_path))
        assert data.test.y.tolist() == [1] * 5
        assert data.notes == ("these folders are not used: val",)

    def test_train_folder_alone_is_split(self, tmp_path):
        write_classes(tmp_path / "train")
        data = load(str(tmp_path))
        assert (data.classes, len(data.test)) == (["cat", "dog"], 2)

    @pytest.mark.parametrize(
        ("name", "image", "pixel"),
        [
            ("large.JPG", Image.new("RGB", (90, 70), (200, 40, 10)), (200, 40, 10)),
            ("cmyk.jpeg", Image.new("CMYK", (6, 4), (255, 0, 255, 0)), (0, 255, 0)),
            ("palette.gif", Image.new("RGB", (3, 3), (0, 0, 255)).convert("P"), (0, 0, 255)),
            ("clear.png", Image.new("RGBA", (6, 4), (0, 0, 0, 0)), (128, 128, 128)),
            ("deep.png", Image.fromarray(np.full((4, 6), 150 * 257, np.uint16)), 150),
            ("bits.bmp", Image.new("1", (6, 4), 1), 255),
        ],
    )
    def test_mixed_sizes_and_modes(self, tmp_path, name, image, pixel):
        write_classes(tmp_path / "train")
        write_image(tmp_path / "test/cat" / name, image)
        data = load(str(tmp_path))
        assert data.input_shape == (4, 6, *np.shape(pixel))
        assert np.abs(data.test.x.astype(int) - pixel).max() <= 2

    def test_camera_orientation(self, tmp_path):
        exif = Image.Exif()
        exif[0x0112] = 6  # Shown turned a quarter clockwise.
        for name in ("train/a/1.png", "train/b/1.png", "test/a/1.png"):
            write_image(tmp_path / name, Image.fromarray(X[0]), exif=exif)
        assert_array_equal(load(str(tmp_path)).test.x[0], np.rot90(X[0], -1))

    def test_sizes(self, tmp_path, monkeypatch):
        write_classes(tmp_path, size=(256, 128), mode="RGB")
        assert load(str(tmp_path)).input_shape == (32, 64, 3)
        assert load(str(tmp_path), image_size=10).input_shape == (10, 10, 3)
        refused(tmp_path, "a sample has 30,000,000,000 values", image_size=100_000)
        monkeypatch.setattr(dataset, "MAX_BYTES", 1000)
        refused(tmp_path, "10 images .* would take")

    @pytest.mark.parametrize("length", [0, 20, 60])
    def test_truncated_image(self, tmp_path, length):
        write_classes(tmp_path)
        write_image(path := tmp_path / "dog/cut.png", Image.fromarray(X[0]))
        path.write_bytes(path.read_bytes()[:length])
        refused(tmp_path, "cannot read the image .*cut.png")

    def test_float_pixels_are_not_clipped(self, tmp_path):
        write_classes(tmp_path)
        write_image(tmp_path / "dog/depth.tif", Image.new("F", (6, 4), 0.5))
        refused(tmp_path, "depth.tif: only 8-bit and 16-bit")

    def test_empty_class(self, tmp_path):
        write_classes(tmp_path)
        (tmp_path / "emu").mkdir()
        refused(tmp_path, "emu holds no images")

    def test_unlabelled_folders_are_not_classes(self, tmp_path):
        write_classes(tmp_path, ["train", "test"])
        refused(tmp_path, "no folder per class of images in .*train")


def write_splits(folder, *names):
    """Each split's images have a shade of their own, which is ten times its position."""
    for position, name in enumerate(names):
        for label in ("cat", "dog"):
            for number in range(5):
                write_image(
                    folder / name / label / f"{number}.png", Image.new("L", (2, 2), 10 * position)
                )


def shades(part):
    return set(part.x.ravel().tolist())


class TestSplits:
    @pytest.mark.parametrize(
        ("names", "test"),
        [
            ("train valid train_valid", 10),
            ("trainset testset", 10),
            ("TrainData TestData", 10),
            ("CatsTrain CatsTest", 10),
            ("training_set test_set validation_set", 10),
            ("trainval test", 10),
            ("train_val", None),
            ("train_val val", None),
        ],
    )
    def test_which_folder_is_which(self, tmp_path, names, test):
        write_splits(tmp_path, *names.split())
        data = load(str(tmp_path))
        assert (data.classes, shades(data.train), shades(data.test)) == (
            ["cat", "dog"],
            {0},
            {test or 0},
        )
        assert (len(data.train), len(data.test)) == ((10, 10) if test else (8, 2))
        assert all(name in " ".join(data.notes) for name in names.split())

    @pytest.mark.parametrize(
        ("names", "message"),
        [
            ("train train_extra test", "train, train_extra could each be the train split"),
            ("train test_a test_b", "could each be the test split"),
            ("val test", "not exactly one for training"),
            ("train_test", "not exactly one for training"),
        ],
    )
    def test_ambiguous_splits_are_refused(self, tmp_path, names, message):
        write_splits(tmp_path, *names.split())
        refused(tmp_path, message)

    def test_splits_under_other_names_are_pointed_out(self, tmp_path):
        write_splits(tmp_path, "fold1", "fold2")
        assert "fold1, fold2 are read as classes" in load(str(tmp_path)).notes[0]

    @pytest.mark.parametrize(
        "names",
        ["freight_train passenger_train", "test_negative test_positive", "BulletTrain/a Car/a"],
    )
    def test_classes_may_have_such_words_in_their_names(self, tmp_path, names):
        write_classes(tmp_path, names.split())
        assert load(str(tmp_path)).classes == [name.removesuffix("/a") for name in names.split()]

    def test_splits_without_classes_are_pointed_out(self, tmp_path):
        write_classes(tmp_path, ["train", "test", "unlabelled"])
        assert "test, train are read as classes" in load(str(tmp_path)).notes[0]

    def test_an_unlabelled_val_folder_is_not_used(self, tmp_path):
        write_splits(tmp_path, "train")
        write_image(tmp_path / "val/images/1.png", Image.new("L", (2, 2), 99))
        assert "these folders are not used: val" in load(str(tmp_path)).notes

    @pytest.mark.parametrize("place", ["test", "test/unknown"])
    def test_an_unlabelled_test_folder_gives_way_to_val(self, tmp_path, place):
        write_splits(tmp_path, "train", "val")
        write_image(tmp_path / place / "1.png", Image.new("L", (2, 2), 99))
        data = load(str(tmp_path))
        assert (shades(data.test), data.notes) == ({10}, ("these folders are not used: test",))

    def test_accents_stored_either_way_are_one_class(self, tmp_path):
        for split, form in (("train", "NFC"), ("test", "NFD")):
            write_classes(
                tmp_path / split, [unicodedata.normalize(form, name) for name in ("café", "thé")]
            )
        data = load(str(tmp_path))
        assert data.classes == ["café", "thé"]
        assert_array_equal(data.test.x[:, 0, 0], 100 * data.test.y)


class TestNothingIsLostWithoutANote:
    @pytest.mark.parametrize(("largest", "white"), [(200, 255), (4000, 4095), (60_000, 65_535)])
    @pytest.mark.parametrize(("suffix", "dtype"), [("png", "uint16"), ("tif", "int32")])
    def test_deep_images_keep_their_contrast(self, tmp_path, suffix, dtype, largest, white):
        values = np.linspace(0, largest, 24).reshape(4, 6).astype(dtype)
        for name, image in {"train/a": values, "train/b": values // 2, "test/a": values}.items():
            write_image(tmp_path / name / f"1.{suffix}", Image.fromarray(image))
        data = load(str(tmp_path))
        assert_array_equal(data.train.x, np.rint(255 / white * np.stack([values, values // 2])))
        assert f"0 to {white:,} is mapped" in data.notes[-1]

    @pytest.mark.parametrize("place", [".", "train"])
    def test_images_beside_the_folders(self, tmp_path, place):
        write_splits(tmp_path, "train", "test")
        write_image(tmp_path / place / "loose.png", Image.new("L", (2, 2)))
        [note] = load(str(tmp_path)).notes
        assert note.startswith("skipped 1 file(s)")
        assert note.endswith("loose.png")

    @pytest.mark.parametrize("suffix", ["tif", "gif"])
    def test_later_pages(self, tmp_path, suffix):
        write_classes(tmp_path)
        pages = [Image.new("L", (6, 4), shade) for shade in (0, 200)]
        write_image(
            tmp_path / f"cat/stack.{suffix}", pages[0], save_all=True, append_images=pages[1:]
        )
        assert "only the first page or frame is read of 1 image" in load(str(tmp_path)).notes[0]

    def test_colour_in_16_bits(self, tmp_path):
        def chunk(body):
            return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

        write_classes(tmp_path)
        parts = [
            b"IHDR" + struct.pack(">II5B", 6, 4, 16, 2, 0, 0, 0),
            b"IDAT" + zlib.compress(bytes(4 * 37)),
            b"IEND",
        ]
        (tmp_path / "cat/deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
        assert "only the upper 8 of 16 bits are read of 1 image" in load(str(tmp_path)).notes[0]

    def test_a_mistyped_tag_beside_the_orientation(self, tmp_path):
        tags = struct.pack("<HHHIHHHHI4sI", 2, 0x112, 3, 1, 6, 0, 0x11A, 2, 3, b"72", 0)
        for name in ("train/a", "train/b", "test/a"):
            write_image(
                tmp_path / name / "1.jpg",
                Image.new("L", (4, 6)),
                exif=b"Exif\0\0II*\0\x08\0\0\0" + tags,
            )
        assert load(str(tmp_path)).input_shape == (4, 6)

    def test_resizing(self, tmp_path):
        write_classes(tmp_path)
        write_image(tmp_path / "cat/large.png", Image.new("L", (9, 9)))
        assert load(str(tmp_path)).notes[0] == "1 image(s) are resized to 4 x 6"

    @pytest.mark.parametrize("compression", [None, "tiff_lzw"])
    def test_a_turned_tiff(self, tmp_path, compression):
        for name in ("train/a", "train/b", "test/a"):
            write_image(
                tmp_path / name / "1.tif",
                Image.fromarray(X[0]),
                tiffinfo={0x0112: 6},
                compression=compression,
            )
        assert_array_equal(load(str(tmp_path)).test.x[0], np.rot90(X[0], -1))

    def test_a_drive_s_thumbnails_are_no_samples(self, tmp_path):
        write_classes(tmp_path)
        for place in ("cat/@eaDir/0.png/thumb.jpg", "@eaDir/cat/thumb.jpg"):
            write_image(tmp_path / place, Image.new("L", (6, 4)))
        data = load(str(tmp_path))
        assert (data.classes, len(data.train) + len(data.test)) == (["cat", "dog"], 10)

    def test_a_link_to_images_elsewhere_is_followed(self, tmp_path):
        write_classes(tmp_path / "data", ["cat"])
        write_classes(tmp_path, ["elsewhere"])
        (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
        data = load(str(tmp_path / "data"))
        assert (data.classes, len(data.train) + len(data.test)) == (["cat", "dog"], 10)

    @pytest.mark.parametrize("target", ["cat", "dog", "."])
    def test_a_link_to_a_folder_that_is_read_already(self, tmp_path, target):
        write_classes(tmp_path)
        (tmp_path / "cat/again").symlink_to(tmp_path / target)
        refused(tmp_path, "again.* are the same folder, through a link")

    def test_a_test_folder_that_links_to_the_training_one(self, tmp_path):
        write_splits(tmp_path, "train")
        (tmp_path / "test").symlink_to(tmp_path / "train")
        refused(tmp_path, "are the same folder")

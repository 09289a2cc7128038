"""Which images of a folder are for training and for testing, and the class of each."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from bwkeras._experiments import UserError

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")

# A word of a split's name, such as `train`, `testing`, `trainval` or `validationset`.
_SPLIT_WORD = re.compile(
    "(?:train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?){1,2}(?:set|data|images?|imgs?)?"
)
# Made by Windows, macOS and network drives, and never by the user.
_SYSTEM = {"__macosx", "desktop.ini", "thumbs.db", "@eadir", "@__thumb", "#recycle", "$recycle.bin"}


def listing(folder: Path) -> tuple[list[dict[Path, str]], tuple[str, ...]]:
    """Each training image's class, then each test image's if there is a test folder; and notes."""
    splits, notes = _choose_splits(folder)
    skipped = [path for root in {folder, *splits} for path in visible(root) if not path.is_dir()]
    seen = {folder.resolve(): folder}
    parts: list[dict[Path, str]] = []
    for split in splits:
        if not (classes := _subfolders(split)):
            raise UserError(f"found no IDX files, and no folder per class of images, in {split}")
        parts.append({})
        for each in classes:
            files = list(_walk(each, seen))
            if not (images := [path for path in files if path.suffix.lower() in SUFFIXES]):
                raise UserError(f"the class folder {each} holds no images ({' '.join(SUFFIXES)})")
            parts[-1] |= dict.fromkeys(images, as_text(each.name))
            skipped += [path for path in files if path not in parts[-1]]
    if skipped:
        notes.append(
            f"skipped {len(skipped):,} file(s) of no known image type or in no class folder, "
            f"such as {min(skipped)}"
        )
    return parts, tuple(notes)


def _choose_splits(folder: Path) -> tuple[list[Path], list[str]]:
    """The folder of training classes, then that of test classes if there is one; and notes."""
    subfolders = _subfolders(folder)
    named = _named_like_splits(subfolders)
    # "train" is also a vehicle: a folder of such a name with no classes in it is a class.
    splits = {path: roles for path, roles in named.items() if _subfolders(path)}
    if not splits and len(named) == len(subfolders) and {"train"} < set().union(*named.values()):
        raise UserError(f"found no folder per class of images in {max(named)}")
    has_training = any("train" in roles for roles in splits.values())
    if not splits or (not has_training and len(named) < len(subfolders)):
        return [folder], _note_if_like_splits(subfolders, named)

    def only(*roles: str) -> list[Path]:
        paths = [path for path in splits if splits[path] == set(roles)]
        if len(paths) > 1:
            raise UserError(f"{_names(paths)} could each be the {roles[0]} split: keep only one")
        return paths

    if not (train := only("train") or only("train", "val")):
        raise UserError(
            f"{_names(splits)} look like splits, but there is not exactly one for training: "
            "name it train, or pass the folder that holds the classes"
        )

    def labelled(role: str) -> list[Path]:
        # A competition's test images often lie in one folder that is no class, such as `unknown`.
        return [path for path in only(role) if _classes(_inner(path)) & _classes(_inner(train[0]))]

    # A folder such as `train_val` holds the validation images too, so they cannot test it.
    test = labelled("test") or (labelled("val") if only("train") else [])
    notes = []
    if any(path.name not in ("train", "test", "val") for path in train + test):
        uses = zip(train + test, ("training", "testing"), strict=False)
        notes.append(" and ".join(f"{path.name} is for {use}" for path, use in uses))
    if unused := [path for path in subfolders if path not in train + test]:
        notes.append(f"these folders are not used: {_names(unused)}")
    return list(map(_inner, train + test)), notes


def _inner(split: Path) -> Path:
    """The folder that holds a split's classes. Unpacking often gives `train/train/CLASS`."""
    inside = _subfolders(split)
    is_wrapper = [path.name for path in inside] == [split.name] and _subfolders(inside[0])
    return _inner(inside[0]) if is_wrapper else split


def _named_like_splits(folders: list[Path]) -> dict[Path, set[str]]:
    """The folders whose names hold "train", "test" or "val", each with the words that it holds."""

    def roles(name: str) -> set[str]:
        words = filter(_SPLIT_WORD.fullmatch, re.findall("[a-z]+", name.lower()))
        return set(re.findall("train|test|val", " ".join(words)))

    # A capital starts a word in `CatsTrain` beside `CatsTest`, but not in a lone `BulletTrain`.
    found = {path: roles(re.sub("(?<=[a-z])(?=[A-Z])", "_", path.name)) for path in folders}
    if len(set().union(*found.values())) < 2:
        found = {path: roles(path.name) for path in folders}
    return {path: own for path, own in found.items() if own}


def _note_if_like_splits(classes: list[Path], named: dict[Path, set[str]]) -> list[str]:
    """Point out classes that are named as splits are, or that all hold the same subfolders."""
    nested = len(classes) > 1 and len(set.intersection(*map(_classes, classes))) > 1
    if not nested and not {"train"} < set().union(*named.values()):
        return []
    return [
        f"{_names(classes if nested else named)} are read as classes; if they are splits, "
        "arrange them as train/CLASS/* and test/CLASS/*"
    ]


def _walk(folder: Path, seen: dict[Path, Path]) -> Iterator[Path]:
    """Every visible file below `folder`. A folder read twice would put test images in training."""
    if (first := seen.setdefault(folder.resolve(), folder)) != folder:
        raise UserError(f"{folder} and {first} are the same folder, through a link: remove it")
    for path in visible(folder):
        yield from _walk(path, seen) if path.is_dir() else [path]


def as_text(name: str) -> str:
    """A file's name. macOS stores accents apart, and Linux allows bytes that are no text."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode("utf-8", "backslashreplace"))


def visible(folder: Path) -> list[Path]:
    """What `folder` holds, in order, without hidden files and system folders."""
    paths = sorted(folder.iterdir())
    return [p for p in paths if not p.name.startswith(".") and p.name.lower() not in _SYSTEM]


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def _classes(split: Path) -> set[str]:
    return {as_text(path.name) for path in _subfolders(split)}


def _names(paths: Iterable[Path]) -> str:
    return ", ".join(path.name for path in paths)

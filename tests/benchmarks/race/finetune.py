"""`python -m tests.benchmarks.race.finetune DATA` fine-tunes a ResNet-18 with each norm.

It needs what `tests.benchmarks.pretrained` does. Each run is saved when it ends.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from bwref.torch import convert, recalibrate
from tests.benchmarks import pretrained
from tests.benchmarks.race import data, tuning
from tests.benchmarks.race.store import remembered
from tests.benchmarks.timing import table

SIDE, BATCH_SIZE, IMAGES, VALIDATION_IMAGES = 64, 50, 5000, 2000
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Run(NamedTuple):
    norm: str
    rate: float


def prepared(images):
    enlarged = nn.functional.interpolate(images / 255, SIDE, mode="bilinear")
    return ((enlarged - MEAN) / DEVIATION).contiguous(memory_format=torch.channels_last)


def start(norm, train):
    """The pretrained network with a new classifier. Whitening keeps its predictions."""
    torch.manual_seed(0)
    model = pretrained.resnet18().to(memory_format=torch.channels_last)
    model.fc = nn.Linear(512, int(train.labels.max()) + 1)
    sample = prepared(train.images[:250])
    recalibrate(model, sample)  # For both norms: these images are not ImageNet's.
    settings = {"group_size": 16, "momentum": 0.1, "shrinkage": 0}  # as in the race
    return model if norm == "batch norm" else convert(model, data=sample, **settings)


def train_one_epoch(model, train, rate):
    images, labels = (part.split(BATCH_SIZE) for part in train.first(IMAGES))
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, len(images), pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
    )
    for x, y in zip(images, labels, strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(prepared(x)), y, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.benchmarks.race.finetune", description=__doc__
    )
    parser.add_argument("data", metavar="DATA", help="cifar100, or a path as for `bwkeras train`")
    parser.add_argument("--out", type=Path, default=Path("runs/finetune"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    parts = data.load(arguments.data)

    def path(run, suffix):
        return arguments.out / f"{run.norm}-{run.rate:g}.{suffix}"

    def train(run):
        model, began = start(run.norm, parts.train), time.process_time()
        train_one_epoch(model, parts.train, run.rate)
        seconds = time.process_time() - began
        torch.save(model, path(run, "pt"))
        score = data.accuracy(model, parts.validation.first(VALIDATION_IMAGES), prepared)
        print(f"{run}: {score:.1f}% after {seconds:.0f} s of CPU time", flush=True)
        return {"validation": score, "cpu_seconds": seconds}

    def result(run):
        return remembered(path(run, "json"), lambda: train(run))

    def row(norm):
        directions = tuning.both_ways("rate")
        run = tuning.climb(Run(norm, 2e-3), lambda run: result(run)["validation"], directions)
        model = torch.load(path(run, "pt"), weights_only=False)
        test = remembered(
            path(run, "final.json"), lambda: {"test": data.accuracy(model, parts.test, prepared)}
        )
        return [norm, f"{run.rate:g}", test["test"], result(run)["cpu_seconds"]]

    rows = [row(norm) for norm in ("batch norm", "whitening")]
    table("Fine-tuning ResNet-18", ["norm", "rate", "test, %", "CPU seconds"], rows)


if __name__ == "__main__":
    main()

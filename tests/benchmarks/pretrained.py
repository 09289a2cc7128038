"""`python -m tests.benchmarks.pretrained` converts, trains and freezes a pretrained ResNet-18.

It needs ``huggingface_hub`` and ``safetensors``, and downloads timm's ``resnet18.a1_in1k``
(Wightman, Touvron and Jégou; Apache 2.0). The images are crops of scikit-learn's two photographs.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import OrderedDict

import numpy as np
import torch
from sklearn.datasets import load_sample_images
from torch import nn


def convolution(inputs, outputs, size, stride):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3, 1)
        self.downsample = nn.Sequential(*(convolution(inputs, outputs, 1, 2) if stride > 1 else ()))

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18():
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    parts = OrderedDict(zip(["conv1", "bn1"], convolution(3, 64, 7, 2), strict=True))
    parts.update(act=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    for stage, width in enumerate([64, 128, 256, 512], 1):
        parts[f"layer{stage}"] = nn.Sequential(
            Block(max(width // 2, 64), width), Block(width, width)
        )
    parts.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    model = nn.Sequential(parts)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def crops(count, rng, side=128):
    """Normalized crops, and which photograph each is from."""
    photos = (np.array(load_sample_images().images) / 255 - [0.485, 0.456, 0.406]) / 0.226
    labels, tops, lefts = rng.integers([2, 427 - side, 640 - side], size=(count, 3)).T
    x = [photos[i, y : y + side, x : x + side] for i, y, x in zip(labels, tops, lefts, strict=True)]
    return torch.tensor(np.array(x), dtype=torch.float32).permute(0, 3, 1, 2), torch.tensor(labels)


def main():
    from bwref.torch import convert, freeze, recalibrate

    rng, old = np.random.default_rng(0), resnet18()
    (x, _), (held_out, _) = crops(128, rng), crops(32, rng)
    for method in ("zca", "cholesky", "itn"):
        model = convert(old, data=x, recovery="coloring", method=method)
        with torch.no_grad():
            logits = old(held_out)
            error = (model(held_out) - logits).abs().max()
        print(f"{method}: logits of up to {logits.abs().max():.1f} differ by {error:.1e}")

    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01, 0.9), []
    for _ in range(20):
        batch, labels = crops(16, rng)
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model.train()(batch), labels))
        losses[-1].backward()
        optimizer.step()
    print(f"20 steps take the loss from {losses[0].item():.2f} to {losses[-1].item():.3f}")

    recalibrate(model, x)
    frozen = freeze(model)
    print(f"{sum(isinstance(each, nn.Identity) for each in frozen.modules())} of 20 norms merged")
    with tempfile.NamedTemporaryFile() as file, torch.no_grad():
        torch.save((frozen, held_out, model.eval()(held_out)), file.name)
        program = (
            "import sys, torch; sys.modules['bwref'] = None\n"
            f"model, x, y = torch.load({file.name!r}, weights_only=False)\n"
            "print(f'Without bwref, the frozen logits differ by {(model(x) - y).abs().max():.1e}')"
        )
        subprocess.run([sys.executable, "-c", program], check=True)


if __name__ == "__main__":
    argparse.ArgumentParser(
        "python -m tests.benchmarks.pretrained", description=__doc__
    ).parse_args()
    # By its full name, which the pickle of `Block` then has.
    from tests.benchmarks import pretrained

    pretrained.main()

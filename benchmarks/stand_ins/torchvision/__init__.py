"""As much of torchvision as Ray's examples use, with random pictures in place of downloads."""

import sys
import types

import numpy as np
import torch


class Pictures(torch.utils.data.Dataset):
    def __init__(self, count, shape, transform):
        self.pixels = np.random.default_rng(0).integers(256, size=(count, *shape), dtype="uint8")
        self.transform = transform

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.transform(self.pixels[index]), index % 10


def composed(steps):
    def apply(picture):
        for step in steps:
            picture = step(picture)
        return picture

    return apply


def submodule(name, **members):
    vars(module := types.ModuleType(f"{__name__}.{name}")).update(members)
    return sys.modules.setdefault(module.__name__, module)


utils = submodule("utils")
datasets = submodule(
    "datasets",
    MNIST=lambda root, transform, **_: Pictures(10_000, (1, 28, 28), transform),
    FakeData=lambda count, shape, transform, **_: Pictures(count, shape, transform),
)
transforms = submodule(
    "transforms",
    Compose=composed,
    Resize=lambda side: lambda picture: np.resize(picture, (len(picture), side, side)),
    ToTensor=lambda: lambda picture: torch.from_numpy(picture).float().div(255),
    Normalize=lambda mean, spread: lambda picture: picture.sub(mean[0]).div_(spread[0]),
)

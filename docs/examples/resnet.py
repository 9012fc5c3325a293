"""ResNet-18 (He et al., 2015), in plain `torch.nn`."""

from collections import OrderedDict

from torch import nn


def normalised_convolution(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        widens = inputs != outputs
        self.first = normalised_convolution(inputs, outputs, 3, stride=2 if widens else 1)
        self.second = normalised_convolution(outputs, outputs, 3)
        self.shortcut = normalised_convolution(inputs, outputs, 1, 2) if widens else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def resnet18(classes=10):
    stem = nn.Sequential(normalised_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    layers = OrderedDict(stem=stem)
    for number, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{number}"] = nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
    layers["head"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))
    return nn.Sequential(layers)

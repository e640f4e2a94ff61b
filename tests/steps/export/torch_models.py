"""Small PyTorch models, named to the export step as ``tests.steps.export.torch_models:function``."""

import os

import torch
from torch import nn


def classifier():
    """The smallest model for which PyTorch's default exporter ignores opset 17."""
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, 5))


def with_example():
    print("a factory may print")
    return classifier(), torch.zeros(1, 3, 8, 8)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, input_ids, scale=1.0, attention_mask=None, labels=None):
        assert labels is None
        hidden = self.table(input_ids) * attention_mask.unsqueeze(-1) * scale
        return {"logits": self.head(hidden.sum(1)), "hidden": hidden, "loss": None}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def crashing():
    os.abort()


def raising():
    raise FileNotFoundError("weights.safetensors")


def no_model():
    return {"weight": 1}

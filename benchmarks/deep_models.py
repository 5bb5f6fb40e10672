"""`backward` beside DDP on models with a real number of parameters.

They are narrow, so the time is mostly the host's work for each parameter. That is what a GPU waits for.
"""

import torch
from steps import stepper
from timing import interleaved, report
from torch import nn

import devshim


def transformer():
    """It has 300 parameters, and its head two more."""
    layers = [nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True) for _ in range(25)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 32, 10))


def convolution(inputs, outputs, size=1, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        narrowing, widening = convolution(inputs, width), convolution(width, 4 * width)
        self.body = nn.Sequential(narrowing, nn.ReLU(), convolution(width, width, 3, stride), nn.ReLU(), widening)
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, stride=stride)

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet():
    """ResNet-50 at an eighth of its width. It has 161 parameters."""
    layers, inputs = [convolution(3, 8, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 8
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            layers.append(Bottleneck(inputs, 8 << stage, 2 if stage and not block else 1))
            inputs = 32 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def time_steps(_, build, shape, sync_batchnorm):
    batch = (torch.randn(shape), torch.randint(10, shape[:1]))
    model = devshim.replicate(build(), sync_batchnorm=sync_batchnorm)
    contenders = {
        "DDP": stepper(nn.parallel.DistributedDataParallel(build()), batch, devshim.to_device),
        "devshim": stepper(model, batch, devshim.to_device, devshim.backward, devshim.mark_step),
    }
    return interleaved(contenders, 4, 41, devshim.barrier)


def deep_models():
    for work, arguments, target in [
        ("a deep, narrow transformer", (transformer, (4, 8, 32), True), 1.0),
        ("a narrow ResNet-50 with `sync_batchnorm=False`", (resnet, (4, 3, 32, 32), False), 1.0),
        ("the same, synchronised in devshim only", (resnet, (4, 3, 32, 32), True), None),
    ]:
        report(f"{work}, 2 ranks", devshim.spawn(time_steps, arguments, nprocs=2, backend="cpu")[0], target)

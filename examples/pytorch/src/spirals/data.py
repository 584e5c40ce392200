"""Points on three interleaved spirals."""

import torch

CLASSES = 3


def make_spirals(count, seed, device):
    """The points, and the spiral that each lies on."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    radius = 0.1 + torch.rand(count, generator=generator)
    angle = 2 * torch.pi * labels / CLASSES + 5 * radius + 0.2 * torch.randn(count, generator=generator)
    points = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1)
    return points.to(device), labels.to(device)

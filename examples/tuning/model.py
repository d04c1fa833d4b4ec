"""A small network, and the curve that it is to learn."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def network() -> torch.nn.Module:
    torch.manual_seed(0)
    layers = torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    return torch.nn.Sequential(*layers).to(DEVICE)


def loss_of(model: torch.nn.Module, *, seed: int) -> torch.Tensor:
    x = torch.randn(256, 1, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    return torch.nn.functional.mse_loss(model(x), torch.sin(2 * x))

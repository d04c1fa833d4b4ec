"""List the sweep's models by their loss on data that none has seen, the best first."""

from pathlib import Path

import torch
from model import DEVICE, loss_of, network

model, losses = network(), {}
for path in Path().glob("rate-*.pt"):
    model.load_state_dict(torch.load(path, map_location=DEVICE))
    losses[path.stem] = loss_of(model, seed=1_000_000).item()
for name in sorted(losses, key=losses.get):
    print(f"{name} {losses[name]:.4f}")

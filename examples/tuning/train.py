"""Train at the learning rate that this task's line of rates.txt gives, and save the weights."""

import json
import os
import sys
from pathlib import Path

import torch
from model import loss_of, network

rate = float(os.environ["GPUYARD_TASK"])
most_norm = json.loads(Path("settings.json").read_text())["max_gradient_norm"]
model = network()
for step in range(300):
    model.zero_grad()
    loss = loss_of(model, seed=step)
    if not loss.isfinite():
        sys.exit(f"rate {rate:g} diverged at step {step}")
    loss.backward()
    if most_norm:
        torch.nn.utils.clip_grad_norm_(model.parameters(), most_norm)
    with torch.no_grad():
        for weights in model.parameters():
            weights -= rate * weights.grad
torch.save(model.state_dict(), f"rate-{rate:g}.pt")

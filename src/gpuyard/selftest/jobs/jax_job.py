"""An ordinary JAX program."""

from typing import Any

import jax
import jax.numpy as jnp

from .framework import BLOCK_BYTES, FrameworkJob


class JaxJob(FrameworkJob):
    def open(self) -> dict[str, Any]:
        (device,) = jax.devices("gpu")
        self.allocate_block()  # Its kernel is loaded while there is room.
        return {"memory_stats": device.memory_stats()}

    def allocate_block(self) -> Any:
        return jnp.zeros(BLOCK_BYTES, jnp.uint8).block_until_ready()

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)

    def compute(self) -> bool:
        return bool(jnp.arange(1024).sum() == 1023 * 512)

    def train(self) -> list[float]:
        """XLA tunes the products as it compiles, behind a kernel that waits for the host."""
        keys = jax.random.split(jax.random.PRNGKey(0), 3)
        inputs = jax.random.normal(keys[0], (256, 512))
        targets = jnp.tanh(inputs[:, :16])
        weights = [
            jax.random.normal(key, shape) / 512**0.5
            for key, shape in zip(keys[1:], ((512, 512), (512, 16)), strict=True)
        ]

        def loss_of(weights: list[Any], inputs: Any, targets: Any) -> Any:
            return jnp.mean((jnp.tanh(inputs @ weights[0]) @ weights[1] - targets) ** 2)

        def step(weights: list[Any], inputs: Any, targets: Any) -> tuple[list[Any], Any]:
            loss, slopes = jax.value_and_grad(loss_of)(weights, inputs, targets)
            return [old - 0.5 * slope for old, slope in zip(weights, slopes, strict=True)], loss

        compiled, losses = jax.jit(step), []
        for _ in range(60):
            weights, loss = compiled(weights, inputs, targets)
            losses.append(float(loss))
        return losses

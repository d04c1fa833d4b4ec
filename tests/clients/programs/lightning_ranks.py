"""Add up a number from each rank with Lightning, which finds its ranks by itself."""

from lightning_fabric import Fabric
from report import report

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
total = fabric.all_reduce(fabric.global_rank + 1, reduce_op="sum").item()
report(fabric.global_rank, total=total, cluster=type(fabric.strategy.cluster_environment).__name__)
fabric.barrier()

"""Start Ray, and on each GPU that it finds an actor that reports its variables."""

import os
import tempfile
from pathlib import Path

# Without these it looks for its outer address, reports its use, and asks which cloud it is on.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
Path("~/ray_bootstrap_config.yaml").expanduser().write_text("max_workers: 0\n")

import ray  # noqa: E402
from report import report  # noqa: E402


@ray.remote(num_gpus=1, num_cpus=0)
class Rank:
    def report(self, rank):
        report(rank)


# A test's own folder is too long a path for Ray's sockets.
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    options = {"include_dashboard": False, "object_store_memory": 80 << 20, "_temp_dir": folder}
    with ray.init(address="local", num_cpus=0, **options):
        ranks = [Rank.remote() for _ in range(int(ray.cluster_resources()["GPU"]))]
        ray.get([actor.report.remote(rank) for rank, actor in enumerate(ranks)])

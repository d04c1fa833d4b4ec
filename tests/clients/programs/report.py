"""Write what this rank was given to rank-N.json. With --stay, stay until it is stopped."""

import json
import os
import signal
import sys
from pathlib import Path


def report(rank=None, **results):
    rank = os.environ.get("RANK", 0) if rank is None else rank
    env = {name: value for name, value in os.environ.items() if "DEVICE" in name or "RANK" in name}
    draft = Path(f"rank-{rank}.new")
    draft.write_text(json.dumps({"pid": os.getpid(), "env": env, **results}))
    draft.rename(draft.with_suffix(".json"))


if __name__ == "__main__":
    report()
    if "--stay" in sys.argv:
        signal.pause()

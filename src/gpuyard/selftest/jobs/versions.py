"""Prints this Python's version and its GPU packages as JSON. It imports none of them."""

import json
import platform
import re
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path


def obstacle(module: str) -> str:
    """Say why this framework cannot use an NVIDIA card here, or return nothing."""
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        return f"{module} is not installed"
    version_file = Path(spec.origin).with_name("version.py")
    build = version_file.read_text() if module == "torch" and version_file.exists() else ""
    if re.search(r"(?m)^cuda\b.*= None", build):
        return "torch is not built for CUDA"
    if module == "jax" and not any(re.match(r"jax.cuda", name) for name in packages()):
        return "jax has no CUDA plugin"
    return obstacle("torch") if module == "triton" else ""


def packages() -> dict[str, str]:
    found = {(each.metadata["Name"] or "").lower(): each.version for each in distributions()}
    pattern = r"torch$|(pytorch.)?triton|jax|cupy|nvidia|cuda|numpy$"
    return {name: found[name] for name in sorted(found) if re.match(pattern, name)}


if __name__ == "__main__":
    obstacles = {module: obstacle(module) for module in ("torch", "jax", "cupy", "triton")}
    facts = {"python": platform.python_version(), "packages": packages(), "obstacles": obstacles}
    print(json.dumps(facts))

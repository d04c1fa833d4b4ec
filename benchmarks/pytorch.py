"""A launch's cost and PyTorch's throughput with a share, from the self-test. Needs a real GPU."""

import os
import sys

if __name__ == "__main__":
    os.makedirs("dist", exist_ok=True)
    options = "--only=launch,torch-throughput*", "--window=10s", "--output=dist", *sys.argv[1:]
    os.execv(sys.executable, [sys.executable, "-m", "gpuyard", "selftest", *options])

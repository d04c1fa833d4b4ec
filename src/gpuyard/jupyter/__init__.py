"""A Jupyter kernel that runs as a workload."""

"""Running a workload as containers in Docker or Podman."""

"""What workloads take from the container or pod that gpuyard itself runs in."""

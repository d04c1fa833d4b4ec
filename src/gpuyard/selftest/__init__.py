"""`gpuyard selftest`: the steps that prove gpuyard on a real NVIDIA card."""

"""Slurm's batch scripts as workloads, and the commands that such scripts call."""

"""Upgrading in place from the last release, while its workloads and its helpers run."""

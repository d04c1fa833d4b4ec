"""Running a workload as a process on this host."""

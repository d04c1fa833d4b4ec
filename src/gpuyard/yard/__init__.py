"""The Python API, through which the command line and compat reach workloads too."""

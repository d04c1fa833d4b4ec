"""The programs that the self-test runs as workloads.

They are copied out and run by whichever Python has the frameworks, 3.10 or later, so they import
nothing of gpuyard.
"""

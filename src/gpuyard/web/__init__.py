"""The read-only page of a host or a cluster."""

"""What the host backend and the node agent share: a host's context, shares, use and partitions."""

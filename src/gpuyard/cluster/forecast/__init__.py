"""When a cluster's pods will end and start, if nobody else arrives. No I/O."""

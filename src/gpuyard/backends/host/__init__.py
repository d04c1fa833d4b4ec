"""The backend that queues, starts and keeps workloads on this host."""

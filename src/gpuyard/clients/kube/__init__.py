"""The client of Kubernetes' API."""

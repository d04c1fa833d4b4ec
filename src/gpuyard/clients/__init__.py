"""The HTTP clients of container engines and of Kubernetes."""

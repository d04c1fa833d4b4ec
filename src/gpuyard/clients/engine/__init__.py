"""The client of Docker's and Podman's API."""

"""How Docker and Podman differ."""

from msgspec import Struct

from gpuyard.access import cdi


class Dialect(Struct, frozen=True, kw_only=True):
    title: str
    address_variable: str
    # `{runtime}` is the user's runtime folder.
    sockets: tuple[str, ...]
    # Where it reads CDI specs, unless it says so itself.
    cdi_folders: tuple[str, ...] = ()
    # Before this version its API drops a request for a CDI device without a word.
    cdi_since: tuple[int, ...] = ()
    # After a failed start it holds the ports until it next collects garbage, which requests hasten.
    port_retries: int = 0
    # It turns a mount into text with these as separators.
    unsafe_in_mounts: str = ""
    # Between an exit and the restart, it reports the container as exited. This tells the two apart.
    stopped_by_hand_path: str | None = None
    # Rootless, a host group has no number in the container, so the user's own are kept.
    keep_groups_annotation: str | None = None
    ignored_when_rootless: tuple[str, ...] = ()
    log_files: int = 1
    # It takes a seccomp profile's content, and not its path.
    takes_seccomp_content: bool = False
    # Undoes its defaults that would change a workload's meaning.
    host_config: dict[str, int] = {}


DIALECTS = {
    "docker": Dialect(
        title="Docker",
        address_variable="DOCKER_HOST",
        sockets=("/var/run/docker.sock", "{runtime}/docker.sock"),
        log_files=4,
        takes_seccomp_content=True,
    ),
    "podman": Dialect(
        title="Podman",
        address_variable="CONTAINER_HOST",
        sockets=("{runtime}/podman/podman.sock", "/run/podman/podman.sock"),
        cdi_folders=cdi.FOLDERS,
        cdi_since=(5, 4),
        port_retries=30,  # A service that has just started needs up to 4.
        host_config={"PidsLimit": -1},
        unsafe_in_mounts=',"\n',
        stopped_by_hand_path="/v4.0.0/libpod/containers/{id}/json",
        keep_groups_annotation="run.oci.keep_original_groups",
        ignored_when_rootless=("ulimits",),
    ),
}

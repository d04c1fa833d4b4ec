"""Images: their names, logins and pulls."""

import os
from collections.abc import Mapping
from contextlib import closing
from urllib.parse import quote as url_quote

from gpuyard.clients.engine.api import Api, JsonLines
from gpuyard.clients.engine.discovery import docker_folder
from gpuyard.images.names import full_name, registry_of
from gpuyard.inputs.settings import Settings
from gpuyard.model.containers import OnProgress, Progress
from gpuyard.model.errors import EngineError


def variables(api: Api, image: str) -> dict[str, str] | None:
    """Return the variables that the image sets, or None if the engine does not have it."""
    try:
        found = api.call("GET", f"/images/{url_quote(image, safe='/:@')}/json")
    except EngineError as error:
        if error.status != 404:
            raise
        return None
    return dict(text.partition("=")[::2] for text in (found.get("Config") or {}).get("Env") or ())


def _login(image: str, settings: Settings, env: Mapping[str, str]) -> dict[str, str]:
    """Return the login header, from the settings or as `docker login` or `podman login` left it."""
    from docker import auth, errors

    registry = registry_of(image)
    if settings.registry_user and registry == registry_of(full_name("x", settings.registry)):
        login = {"username": settings.registry_user, "password": settings.registry_password or ""}
        return {"X-Registry-Auth": auth.encode_header(login).decode()}
    runtime = env.get("XDG_RUNTIME_DIR")
    podman_folder = f"{runtime}/containers" if runtime else f"/run/containers/{os.geteuid()}"
    podman_file = env.get("REGISTRY_AUTH_FILE") or f"{podman_folder}/auth.json"
    for path in filter(os.path.isfile, (f"{docker_folder(env)}/config.json", podman_file)):
        try:
            found = auth.load_config(path).resolve_authconfig(registry)
        except (errors.DockerException, OSError, ValueError, KeyError, AttributeError) as error:
            cause = f"cannot use the logins in {path}: {error}"
            raise EngineError(cause, "Mend that file or its credential helper.") from None
        if found:
            return {"X-Registry-Auth": auth.encode_header(found).decode()}
    return {}


def pull(
    api: Api, image: str, settings: Settings, env: Mapping[str, str], report: OnProgress
) -> dict[str, str]:
    """Pull the image, and return its variables."""
    # Without a tag, an engine pulls all of them.
    tagged = image if ":" in image.rpartition("/")[2] else f"{image}:latest"
    headers = _login(image, settings, env)
    layers: dict[str, tuple[int, int]] = {}
    report(Progress(image))
    try:
        stream = api.open("POST", "/images/create", {"fromImage": tagged}, headers=headers)
        with closing(stream):
            lines = JsonLines()
            for event in (each for chunk in stream for each in lines.feed(chunk)):
                if failure := (event.get("errorDetail") or {}).get("message") or event.get("error"):
                    raise EngineError(" ".join(str(failure).split()), status=500)
                detail, layer = event.get("progressDetail") or {}, event.get("id", "")
                if event.get("status") == "Downloading":
                    layers[layer] = detail.get("current", 0), detail.get("total", 0)
                elif layer in layers:
                    layers[layer] = layers[layer][1], layers[layer][1]
                done, total = map(sum, zip((0, 0), *layers.values(), strict=True))
                report(Progress(image, done, total))
    except EngineError as error:
        if error.status is None:
            raise
        remedy = "Check its name and tag, and log in to its registry if it is private."
        if "dial tcp" in error.cause:
            remedy = "The engine cannot reach that registry. Check its name, the network and proxy."
        raise EngineError(f"cannot pull {image}: {error.cause}", remedy, error.status) from None
    if (found := variables(api, image)) is None:
        raise EngineError(f"the pull of {image} broke off", "Try again.")
    report(Progress(image, finished=True))
    return found

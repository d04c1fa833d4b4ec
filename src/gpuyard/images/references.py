"""An image's name, taken apart."""

import re

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.images.names import registry_of
from gpuyard.model.errors import InvalidInput, quote

DOCKER_HUB = "docker.io"
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9a-fA-F:]+\])(?::\d+)?"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_PATH = rf"{_PART}(?:/{_PART})*"
_NAME = re.compile(rf"({_PATH})(?::(\w[\w.-]{{0,127}}))?(?:@(\w+:[0-9a-f]{{32,}}))?", re.ASCII)
_LOGIN_REMEDY = "Give the user by its option, and the password by its variable."


class Reference(Struct, frozen=True, kw_only=True):
    # With any path that goes before all of its repositories. Empty if the name gives none.
    registry: str
    repository: str
    tag: str
    digest: str = ""

    def __str__(self) -> str:
        return f"{self._place}:{self.tag}"

    @property
    def _place(self) -> str:
        return f"{self.registry}/{self.repository}".lstrip("/")

    @property
    def host(self) -> str:
        return self.registry.partition("/")[0] or DOCKER_HUB

    @property
    def pinned(self) -> str:
        """The name with its digest or else its tag, since skopeo does not take both."""
        return f"{self._place}@{self.digest}" if self.digest else str(self)

    def moved(
        self, registry: str | None, namespace: str | None, default: str | None
    ) -> "Reference":
        """Return it under another registry or namespace.

        `default` is for a name with no registry.
        """
        name = self.repository.rpartition("/")[2]
        return replace(
            self,
            registry=(registry or self.registry or default or "").rstrip("/"),
            repository=f"{namespace}/{name}" if namespace else self.repository,
        )


def parse(text: str) -> Reference:
    registry = registry_of(text) or ""
    match = _NAME.fullmatch(text.removeprefix(f"{registry}/") if registry else text)
    if not match or (registry and not re.fullmatch(_HOST, registry)):
        if "@" in text.rpartition("/")[0]:
            raise InvalidInput("an image's name cannot hold a login", _LOGIN_REMEDY)
        remedy = "Write [REGISTRY/]REPOSITORY[:TAG], with the repository in lower case."
        raise InvalidInput(f"{quote(text)} is not an image's name", remedy)
    repository, tag, digest = match.groups("")
    if digest and not tag:
        raise InvalidInput(f"{quote(text)} has no tag to be known by", "Write NAME:TAG@DIGEST.")
    return Reference(registry=registry, repository=repository, tag=tag or "latest", digest=digest)


def check_registry(text: str, option: str) -> str:
    if "@" in text:
        raise InvalidInput(f"{option} cannot hold a login", _LOGIN_REMEDY)
    if not (re.fullmatch(rf"{_HOST}(/{_PATH})?/?", text) and registry_of(f"{text}/")):
        remedy = "Write HOST[:PORT][/PATH], with a dot or a port, and no https://."
        raise InvalidInput(f"{option}: {quote(text)} is not a registry", remedy)
    return text


def check_namespace(text: str, option: str) -> str:
    if not re.fullmatch(_PATH, text):
        raise InvalidInput(f"{option}: {quote(text)} is not a namespace", "Write it as in: team")
    return text

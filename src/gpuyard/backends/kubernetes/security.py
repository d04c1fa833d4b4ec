"""Docker's security options as the fields of a container's securityContext."""

from typing import Any

from gpuyard.model.containers import Container
from gpuyard.model.errors import InvalidField, quote
from gpuyard.model.parts import parse_security_option

_PROFILE_TYPES = {
    ("seccomp", "unconfined"): "Unconfined",
    ("seccomp", "builtin"): "RuntimeDefault",
    ("apparmor", "unconfined"): "Unconfined",
    ("apparmor", "docker-default"): "RuntimeDefault",
}


def security_context(container: Container) -> dict[str, Any]:
    """Return the fields for its `security_options`, or refuse one that has no equivalent."""
    context: dict[str, Any] = {}
    for at, text in enumerate(container.security_options):
        name, value = parse_security_option(text, field := f"security_options[{at}]")
        # spc_t is the type that SELinux does not confine.
        part, _, label = ("type:spc_t" if value == "disable" else value).partition(":")
        if kind := _PROFILE_TYPES.get((name, value)):
            context["seccompProfile" if name == "seccomp" else "appArmorProfile"] = {"type": kind}
        elif name == "apparmor":
            context["appArmorProfile"] = {"type": "Localhost", "localhostProfile": value}
        elif name == "label" and part in ("user", "role", "type", "level") and label:
            context.setdefault("seLinuxOptions", {})[part] = label
        elif name == "no-new-privileges":
            context["allowPrivilegeEscalation"] = value == "false"
        else:
            raise InvalidField(field, f"Kubernetes cannot honour {quote(text)}", "Leave it out.")
    return context

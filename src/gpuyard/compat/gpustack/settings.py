"""gpuyard's settings, with what the `GPUSTACK_RUNTIME_*` variables change in them."""

from typing import Any

from msgspec.structs import replace

from gpuyard.compat.gpustack import envs
from gpuyard.compat.gpustack.vendors import NAMES
from gpuyard.hardware.vendors import VENDORS
from gpuyard.inputs.settings import Settings, load_settings
from gpuyard.model.vendor_terms import VendorTerms

_FIELDS = {
    "DEPLOY_DEFAULT_CONTAINER_REGISTRY": "registry",
    "DEPLOY_DEFAULT_CONTAINER_REGISTRY_USERNAME": "registry_user",
    "DEPLOY_DEFAULT_CONTAINER_REGISTRY_PASSWORD": "registry_password",
    "DEPLOY_MIRRORED_DEPLOYMENT": "mirror",
    "DEPLOY_MIRRORED_NAME": "mirror_name",
    "DEPLOY_MIRRORED_DEPLOYMENT_IGNORE_ENVIRONMENTS": "mirror_ignore_env",
    "DEPLOY_MIRRORED_DEPLOYMENT_IGNORE_VOLUMES": "mirror_ignore_mounts",
    "DEPLOY_CORRECT_RUNNER_IMAGE": "runner_images",
    "KUBERNETES_SERVICE_TYPE": "service_type",
}
_VENDOR_FIELDS = {
    "DEPLOY_RESOURCE_KEY_MAP_CDI": "cdi_kind",
    "DEPLOY_RESOURCE_KEY_MAP_RUNTIME_VISIBLE_DEVICES": "runtime_variable",
    "DEPLOY_RESOURCE_KEY_MAP_BACKEND_VISIBLE_DEVICES": "selector_variable",
    "DEPLOY_RESOURCE_KEY_MAP_RUNTIME_CLASS": "runtime_class",
}


def resource_keys() -> dict[str, str]:
    """Return each vendor's key in a container's resources."""
    keys = envs.read("DETECT_BACKEND_MAP_RESOURCE_KEY")
    return {vendor: keys.get(names.backend, names.resource_key) for vendor, names in NAMES.items()}


def kinds() -> dict[str, str]:
    """Return, by vendor, the name from which GPUStack forms a pod's resources."""
    given = envs.read("DEPLOY_RESOURCE_KEY_MAP_CDI")
    return {vendor: given.get(key, NAMES[vendor].kind) for vendor, key in resource_keys().items()}


def current() -> Settings:
    envs.warn_of_the_unused()
    settings = load_settings()
    changes = {field: envs.read(name) for name, field in _FIELDS.items() if envs.is_set(name)}
    changes |= {field: tuple(sorted(x)) for field, x in changes.items() if isinstance(x, set)}
    if envs.is_set("DEPLOY_CDI_SPECS_DIRECTORY"):
        changes["cdi_folders"] = (str(envs.read("DEPLOY_CDI_SPECS_DIRECTORY")),)
    return replace(settings, vendors=_vendors(settings), **changes)


def _vendors(settings: Settings) -> dict[str, VendorTerms]:
    terms = dict(settings.vendors)
    for vendor, names in NAMES.items():
        own = terms.get(vendor, VendorTerms())
        if not own.cdi_kind and names.kind != VENDORS[vendor].injection.cdi_kind:
            terms[vendor] = replace(own, cdi_kind=names.kind)
    for name in filter(envs.is_set, _VENDOR_FIELDS):
        given: dict[str, Any] = envs.read(name)
        for vendor, key in resource_keys().items():
            if value := given.get(key) or given.get(kinds()[vendor]):
                change = {_VENDOR_FIELDS[name]: value[0] if isinstance(value, list) else value}
                terms[vendor] = replace(terms.get(vendor, VendorTerms()), **change)
    return terms


def engine_variables() -> dict[str, str]:
    named = {"DOCKER_HOST": envs.read("DOCKER_HOST"), "CONTAINER_HOST": envs.read("PODMAN_HOST")}
    return {name: address.removeprefix("http+") for name, address in named.items() if address}

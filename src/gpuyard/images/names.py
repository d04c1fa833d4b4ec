"""The registry in an image's name."""


def registry_of(image: str) -> str | None:
    first, slash, _ = image.partition("/")
    return first if slash and ("." in first or ":" in first or first == "localhost") else None


def full_name(image: str, default_registry: str | None) -> str:
    if default_registry and registry_of(image) is None:
        return f"{default_registry.rstrip('/')}/{image}"
    return image

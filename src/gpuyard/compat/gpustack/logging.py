"""This package's log."""

import logging

from gpuyard.compat.gpustack import envs
from gpuyard.compat.gpustack.errors import InvalidValue

logger = logging.getLogger(__package__)


def setup_logging() -> None:
    """Log to stderr, and to the file that the settings name."""
    for term in envs.to_list(envs.read("LOG_LEVEL"), ";"):
        module, _, level = term.replace("=", ":").rpartition(":")
        if level.upper() not in logging.getLevelNamesMapping():
            raise InvalidValue(f"{envs.PREFIX}LOG_LEVEL: {level!r} is no level")
        name = module.replace("gpustack_runtime", logger.name) or logger.name
        logging.getLogger(name).setLevel(level.upper())
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if path := envs.read("LOG_TO_FILE"):
        path.parent.mkdir(parents=True, exist_ok=True)
        handlers.append(logging.FileHandler(path))
    for old in logger.handlers:
        old.close()
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
    logger.handlers, logger.propagate = handlers, False

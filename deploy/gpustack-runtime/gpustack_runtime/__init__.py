"""Make `gpustack_runtime` and its modules second names of `gpuyard.compat.gpustack` and its own.

They are the same objects under both names, so a plan or an error of one is one of the other too.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from gpuyard.compat import gpustack


def _own_name(name: str) -> str:
    return gpustack.__name__ + name.removeprefix(__name__)


class _Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        # `python -m` needs a module's code, which the usual finder gives.
        is_alias = name.startswith(f"{__name__}.") and not name.endswith(".__main__")
        return ModuleSpec(name, self) if is_alias and find_spec(_own_name(name)) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_own_name(module.__name__))


sys.meta_path.insert(0, _Aliases())
sys.modules[__name__] = gpustack

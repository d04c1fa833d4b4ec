"""Print where Triton finds libcuda, as it must before `torch.compile` can build a kernel."""

import ctypes
import ctypes.util
import json

from triton.backends.nvidia.driver import libcuda_dirs

(folder,) = set(libcuda_dirs())
version = ctypes.c_int()
ctypes.CDLL(f"{folder}/libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
found = {"folder": folder, "version": version.value, "name": ctypes.util.find_library("cuda")}
print(json.dumps(found))

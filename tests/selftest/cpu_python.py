"""Stands in for a Python whose frameworks have a card, in one whose frameworks have only the CPU.

The self-test's jobs run unchanged on the real PyTorch, JAX and Triton. Their blocks are allocated
from the stand-in driver, so the limiter refuses them. What has no meaning on a CPU is replaced, and
each replacement is held to the signature of the real function.
"""

import contextlib
import ctypes
import json
import os
import runpy
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import create_autospec

cuda = ctypes.CDLL("libcuda.so.1")


def make_context(device=0):
    context = ctypes.c_void_p()
    assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    cuda.cuCtxSetCurrent(context)


class Block:
    def __init__(self, size_bytes, refusal):
        self.address = ctypes.c_uint64()
        if cuda.cuMemAlloc_v2(ctypes.byref(self.address), ctypes.c_size_t(size_bytes)):
            raise refusal

    def __del__(self):
        cuda.cuMemFree_v2(self.address)

    def block_until_ready(self):
        return self


def replace(owner, **functions):
    for name, function in functions.items():
        setattr(owner, name, create_autospec(getattr(owner, name), side_effect=function))


def patch_torch():
    import torch

    captures = []

    def on_cpu(value):
        return (
            {"cuda": "cpu", 8192: 32, 128: 16}.get(value, value)
            if type(value) in (str, int)
            else value
        )

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            options = {name: on_cpu(value) for name, value in (options or {}).items()}
            if function is torch.zeros and options.get("dtype") is torch.uint8:
                return Block(arguments[0], torch.cuda.OutOfMemoryError("CUDA out of memory"))
            if function in (torch.randn, torch.Tensor.to, torch._C._nn._parse_to):
                arguments = list(map(on_cpu, arguments))
            result = function(*arguments, **options)
            for calls in captures:
                calls.append((function, arguments, options, result))
            return result

    class Graph(list):
        def replay(self):
            for function, arguments, options, result in self:
                result.copy_(function(*arguments, **options))

    @contextlib.contextmanager
    def capture(graph, stream):
        captures.append(graph)
        yield
        captures.clear()

    def total_bytes():
        size = ctypes.c_size_t()
        cuda.cuDeviceTotalMem_v2(ctypes.byref(size), 0)
        return size.value

    conf = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    stream = SimpleNamespace(wait_stream=lambda other: None)
    begin = torch.distributed.init_process_group
    replace(torch.distributed, init_process_group=lambda _, **rest: begin("gloo", **rest))
    replace(
        torch.cuda,
        set_device=make_context,
        synchronize=lambda: None,
        empty_cache=lambda: None,
        get_allocator_backend=lambda: conf.partition("backend:")[2] or "native",
        memory_snapshot=lambda: [{"is_expandable": "expandable" in conf}],
        get_device_properties=lambda device: SimpleNamespace(total_memory=total_bytes()),
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=contextlib.nullcontext,
        CUDAGraph=Graph,
        graph=capture,
    )
    torch.set_num_threads(1)
    OnCpu().__enter__()


def patch_triton():
    """The kernel is compiled for an H100 as it is, and then run by Triton's interpreter."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction

    patch_torch()
    card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(card)

    class Compiled(InterpretedFunction):
        def run(self, *arguments, grid, warmup, **options):
            kernel = triton.JITFunction(self.fn).warmup(*arguments, grid=grid, **options)
            assert kernel.asm["cubin"]
            return super().run(*arguments, grid=grid, warmup=warmup, **options)

    triton.jit = Compiled
    Autotuner.do_bench = staticmethod(
        lambda call, quantiles: [call() or 1.0 for _ in quantiles[:1]]
    )


def patch_jax():
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    make_context()
    devices, refusal = jax.devices(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no memory")
    replace(jax, devices=lambda backend: devices)
    replace(jax.numpy, zeros=lambda size, kind: Block(size, refusal))


if sys.argv[1] == "-m":
    package, name = sys.argv[2:]
    sys.argv[1:] = [name]
    {"torch": patch_torch, "triton": patch_triton, "jax": patch_jax}[name]()
    sys.path[0] = os.getcwd()
    runpy.run_module(package, run_name="__main__")
else:
    obstacles = {x: "" if find_spec(x) else "not installed" for x in ("torch", "jax", "triton")}
    print(json.dumps({"obstacles": obstacles | {"cupy": "it has no build for the CPU"}}))

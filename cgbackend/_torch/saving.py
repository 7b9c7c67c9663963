"""Compiled pieces as bytes, through torch's own serialisation."""

import ast
import contextlib
import hashlib
import os
import pathlib
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from cgbackend._torch.inductor import global_state
from cgbackend._torch.ops import inference_mode, outside_modes

_CUSTOM_PASS = re.compile(r"custom_(pre_|post_)?pass$")
_CODE_VARIABLES = ("ATEN_CPU_CAPABILITY", "TRITON_INTERPRET", "TRITON_DEFAULT_FP_FUSION", "TRITON_F32_DEFAULT")
"""The environment variables that change compiled code without showing in Inductor's settings."""
_KERNEL_CHOICES = {
    **{
        f"_get_{backend}_sdp_enabled": f"_set_sdp_use_{backend}"
        for backend in ("math", "flash", "mem_efficient", "cudnn")
    },
    **{
        f"_get_{name}": f"_set_{name}"
        for name in ("math_sdp_allow_fp16_bf16_reduction", "mkldnn_enabled", "cudnn_enabled")
    },
}
"""Eager asks these at each call, and a compiler once."""
_TORCH_NAMESPACES = ("aten", "prims", "inductor", "c10d", "_c10d_functional", "c10d_functional", "cgbackend")


def serializable(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """What Inductor compiles in here can be given to `dumps_compiled`."""
    settings = {"bundled_autograd_cache": True, "bypass_autograd_cache_key": True, "force_autograd_cache": True}
    return torch._functorch.config.patch(settings if enabled else {})


def inductor_settings() -> list[tuple[str, Any]]:
    """All that shapes the code of a piece, but for what `global_state` has."""
    from torch._inductor import config

    # Torch's own key leaves out custom passes, which it compares in another way.
    passes = {name: value for name, value in config.get_config_copy().items() if _CUSTOM_PASS.search(name)}  # type: ignore[attr-defined]
    settings = config.save_config_portable(ignore_private_configs=False) | passes
    del settings["cpp.cxx"]  # a saved piece needs no compiler
    settings |= {f"functorch.{k}": v for k, v in torch._functorch.config.save_config_portable().items()}  # type: ignore[attr-defined]
    settings |= {name: os.environ.get(name) for name in _CODE_VARIABLES}
    settings |= {name: getattr(torch._C, name)() for name in _KERNEL_CHOICES}
    return sorted(settings.items())


def compiler_state() -> tuple[Any, ...]:
    """What `adopt_compiler_state` takes in another process."""
    from torch._inductor import config

    autocast = {
        device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")
    }
    return inductor_settings(), global_state(), autocast, config.cpp.cxx


def adopt_compiler_state(state: tuple[Any, ...]) -> bool:
    """Change this process's settings for good. Returns whether they are then the other's."""
    from torch._inductor import config

    settings, (dtype, threads, deterministic, on_cuda, on_cpu), autocast, config.cpp.cxx = state
    now = dict(inductor_settings())
    for name, value in (item for item in settings if item[1] != now.get(item[0])):
        if name in _KERNEL_CHOICES:
            getattr(torch._C, _KERNEL_CHOICES[name])(value)
        elif name not in _CODE_VARIABLES:  # those count only at a process's start
            setattr(
                torch._functorch.config if name.startswith("functorch.") else config,
                name.removeprefix("functorch."),
                value,
            )
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)
    if deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic)
    torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = on_cuda, on_cpu  # type: ignore[attr-defined]
    for device, (is_enabled, narrow) in autocast.items():
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, narrow)
    return compiler_state() == state


def write_atomic(path: pathlib.Path, contents: bytes) -> None:
    from torch._inductor import codecache

    codecache.write_atomic(str(path), contents, make_dirs=True)


def dumps_compiled(compiled: Any) -> bytes:
    """Torch's entry has Triton's binaries. It leaves C++ to be built again, so those libraries are added."""
    from torch._inductor.codecache import PyCodeCache

    entry, libraries = compiled.serialize(), {}
    graph = entry.compiled_fw.result
    # The very libraries that run here. To ask for them again would build them without the piece's options.
    module = next(module for module in reversed(PyCodeCache.modules) if module.key == graph.cache_key)
    for statement in ast.parse(graph.source_code).body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="cpp_pybinding"), [_, source])):
                path = pathlib.Path(getattr(module, name).__self__.__file__)
                libraries[ast.literal_eval(source)] = path.read_bytes()
    return pickle.dumps((entry, libraries))


def loads_compiled(data: bytes) -> Callable[..., Any]:
    """The caller holds the compile lock."""
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

    entry, libraries = pickle.loads(data)
    with outside_modes(), inference_mode(False), torch.no_grad(), _prebuilt(libraries):
        return deserialize_bundled_cache_entry(entry)


@contextlib.contextmanager
def _prebuilt(libraries: dict[str, bytes]) -> Iterator[None]:
    """Even for a library in its cache, Inductor would first probe the compiler and the CPU."""
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import CppPythonBindingsCodeCache, cache_dir

    def load(_: Any, argument_types: list[str], source: str) -> Any:
        key = "c" + hashlib.sha256(libraries[source]).hexdigest()
        path = pathlib.Path(cache_dir(), "cgbackend", f"{key}.so")
        write_atomic(path, libraries[source])
        return CppPythonBindingsCodeCache._load_library_inner(str(path), key).kernel

    with mock.patch.object(AsyncCompile, "cpp_pybinding", load):
        yield


def is_traced_through(target: Any) -> bool:
    """Whether this is somebody's op that Inductor replaces by what its Python code does, such as a `triton_op`."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(is_traced_through(getattr(target, name)) for name in target.overloads())
    if not isinstance(target, torch._ops.OpOverload) or target.namespace in _TORCH_NAMESPACES:
        return False
    from torch._inductor import decomposition, lowering

    rules = torch._library.simple_registry.singleton.find(target.name()).torch_dispatch_rules
    has_rule = rules.find(torch._subclasses.functional_tensor.FunctionalTensorMode) is not None
    is_lowered = target in lowering.lowerings and target not in lowering.fallbacks
    return target._can_decompose() or has_rule or is_lowered or target in decomposition.decompositions


def op_schema(op: Any) -> tuple[str, Any]:
    """The schema, and the code of a custom op's fake implementation, which gives its results' shapes."""
    definition = torch._library.custom_ops.OPDEFS.get(op._schema.name)
    return str(op._schema), getattr(getattr(definition, "_abstract_fn", None), "__code__", None)

"""Compiling with Inductor."""

import concurrent.futures.process  # noqa: F401 - Inductor needs it, and after the main thread ends it cannot load
import functools
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode

from cgbackend._torch.bad_values import refusing_negative_indices
from cgbackend._torch.cpp_source import mending_cpp
from cgbackend._torch.dynamo import sizes_may_be_one
from cgbackend._torch.graphs import example, is_plain
from cgbackend._torch.ops import inference_mode, outside_modes

_PATCHES = {
    "triton.cudagraphs": False,  # we capture, and Inductor's graphs cannot nest in ours
    "cpp_wrapper": False,  # the CPU engine records the Python wrapper's launches
    "freezing": False,  # layers share one piece, so weights stay inputs
    "fallback_random": True,  # eager's random stream
}
_ON_CUDA = {"combo_kernels": True}
"""Independent small kernels, such as a layer's rotations and cache writes, become one launch. Users may turn it off."""
_GRAIN = 32768
"""ATen keeps a loop with less work than this on one thread. Inductor's default spends a small step in barriers."""


def compile_lock() -> Any:
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def plain_inductor(gm: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    values = [example(out) if isinstance(out, fx.Node) else out for out in gm.graph.output_node().args[0]]  # type: ignore[union-attr]
    owners = [
        value.untyped_storage() if isinstance(value, Tensor) and is_plain(value) else object() for value in values
    ]
    patches = {**options, "triton.cudagraphs": False} | _last_pass([owners.index(owner) for owner in owners])
    return _compile(gm, list(example_inputs), patches)


def _last_pass(storages: Sequence[int]) -> dict[str, Any]:
    from cgbackend._torch.last_pass import LastPass

    return {"post_grad_custom_post_pass": LastPass(storages)}


def _compile(module: fx.GraphModule, inputs: list[Any], patches: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    if not threading.main_thread().is_alive():  # Python has closed Inductor's pool of threads
        patches = patches | {"compile_threads": 1}
    with compile_lock(), refusing_negative_indices(), mending_cpp():
        return compile_fx(module, inputs, config_patches=patches)


@functools.cache
def inductor_defaults() -> dict[str, Any]:
    """Each of Inductor's options, with a value of its kind."""
    from torch._inductor import config

    return config.get_config_copy()  # type: ignore[attr-defined]


def check_inductor_options(options: Mapping[str, Any]) -> None:
    """As `torch.compile` does for its own backend. Raises ValueError."""
    for name, value in options.items():
        if value != _PATCHES.get(name, value) or name in _last_pass(()):
            raise ValueError(f"Inductor's option {name} cannot be {value!r}, since cgbackend sets it; leave it out")
    try:
        torch._TorchCompileInductorWrapper.apply_options(types.SimpleNamespace(config={}), dict(options))  # type: ignore[arg-type]
    except RuntimeError as error:
        raise ValueError(f"for Inductor: {str(error).partition(', known options')[0]}") from None


def options_of_mode(mode: str) -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options(mode))


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def inductor_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def compile_piece(
    module: fx.GraphModule,
    hints: Sequence[int],
    make_inputs: Callable[..., list[Any]],
    storages: Sequence[int],
    options: Mapping[str, Any],
) -> tuple[Callable[..., Any], str]:
    """Compile with one fresh symbol for each hint. `make_inputs(*symbols)` gives the module's example inputs.

    `storages` has a number for each output, and only outputs with the same number may share memory. `options` are
    the user's, for Inductor.
    Returns the compiled function, and the text of a test of whether it is valid for given values of the symbols.
    """
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    with outside_modes(), inference_mode(False), torch.no_grad(), sizes_may_be_one(False):
        env = ShapeEnv()
        mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
        symbols: list[Any] = []
        for index, size in enumerate(hints):
            source = LocalSource(f"t{index}")
            symbol = env.create_symbol(size, source, DimDynamic.DYNAMIC)
            symbols.append(env.create_symintnode(symbol, hint=size, source=source))
        with mode:
            inputs = make_inputs(*symbols)
        for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
            node.meta["example_value"] = value
        for node in module.graph.nodes:  # the cache key asks only whether a method's receiver is a tensor
            if node.op == "call_method":
                node.args[0].meta.setdefault("example_value", inputs[-1] if inputs else None)
        with torch._guards.tracing(torch._guards.TracingContext(mode)):
            # Only where no size varies: code for a small hint may be given any amount of work.
            grain = {} if hints else {"cpp.min_chunk_size": max(_GRAIN // torch.get_num_threads(), 1)}
            tuning = _ON_CUDA if any(isinstance(t, Tensor) and t.is_cuda for t in inputs) else grain
            patches = {**tuning, **options, **_PATCHES, **_last_pass(storages)}
            compiled = _compile_with_retry(module, inputs, patches)
    guards = (env.produce_guards_expression(symbols) or "True").replace("L['", "").replace("']", "")
    names = ", ".join(f"t{index}" for index in range(len(symbols)))
    return compiled, f"lambda {names}: {guards}"


def _compile_with_retry(module: fx.GraphModule, inputs: list[Any], patches: dict[str, Any]) -> Any:
    """For an index that it has simplified, as in transformers' masks, torch 2.11 may check it before declaring it."""
    from torch._inductor import exc

    try:
        return _compile(module, inputs, patches)
    except exc.InductorError as error:
        if not isinstance(error.inner_exception, exc.CppCompileError):
            raise
    return _compile(module, inputs, patches | {"constant_and_index_propagation": False})


def size_test(text: str) -> Callable[..., bool]:
    return eval(text, dict(fx.experimental.symbolic_shapes.SYMPY_INTERP))


def global_state() -> tuple[Any, ...]:
    """The settings that shape compiled code, other than autocast."""
    matmul = torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return torch.get_default_dtype(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), *matmul

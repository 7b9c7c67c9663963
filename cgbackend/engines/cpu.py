"""The CPU engine: it records each launch with its buffers, and replays the flat list.

Inductor's kernels, ours and matrix products are C functions, and each run of them is one native call. Any other op is
called from Python, as are all of them on a machine that cannot build our C++.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.engines.arena import Arena
from cgbackend.engines.engine import Buffer, Captured, CaptureError, Engine, alias, copy_results, data_ptr, span
from cgbackend.engines.guard import THREAD, Guard, tensors_in
from cgbackend.engines.undo import run_and_undo
from cgbackend.kernels.cpu import native
from cgbackend.ops import registry

_ALLOCATIONS = {"aten::empty", "aten::empty_like", "aten::new_empty", "aten::empty_strided", "aten::new_empty_strided"}
_LITTLE_WORK = 2**16
"""Elements for which one thread needs about as long as it takes to end a team of threads and start two."""
_COPIES = {"aten::_to_copy", "aten::clone"}
_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes", "inductor::_reinterpret_tensor"}


class CPUEngine(Engine):
    needs_warm_up = False
    poison = False
    """Fill fresh and released blocks with NaN on each replay, so that tests see any read of them."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.arena = Arena()

    def capture(self, fn: Callable[..., Any], buffers: Sequence[Buffer] = (), collectives: bool = False) -> Captured:
        self.arena.collect()
        recorder = _Recorder(self, collectives)
        inputs = [self.arena.allocate(*buffer) for buffer in buffers]

        def work() -> Any:
            hooks = recorder.allocate, recorder.record_compiled, recorder.record_product
            _torch.record_inductor(*(functools.partial(recorder.unwatched, hook) for hook in hooks))
            return recorder.watch(fn, inputs)

        result = run_and_undo(work, _torch.stop_recording_inductor)
        recorder.collect()
        replay = functools.partial(_replay, native.join(recorder.launches), self.arena)
        return Captured(replay, inputs, result, dict(recorder.hidden))

    def pool_bytes(self) -> int:
        return self.arena.nbytes

    def release(self) -> None:
        self.arena = Arena()

    def before_use(self) -> None:
        """Work on the CPU is in order already."""

    def unavailable(self) -> bool:
        return self.user == threading.get_ident() or getattr(THREAD, "guard", None) is not None


def _replay(launches: Sequence[Callable[[], Any]], arena: Arena) -> None:
    # The ops were recorded below autocast and autograd.
    with _torch.inference_mode(True), _torch.no_autocast():
        for launch in launches:
            launch()


class _Recorder(Guard):
    def __init__(self, engine: CPUEngine, collectives: bool) -> None:
        super().__init__(engine.device, collectives)
        self.arena, self.poison = engine.arena, engine.poison
        self.launches: list[Callable[[], Any]] = []

    def on_address(self, tensor: Tensor) -> None:
        raise CaptureError("data_ptr() is taken for a launch that the CPU engine cannot see")

    def collect(self) -> None:
        for start, nbytes in self.arena.collect():
            self.spoil(start, nbytes)

    def spoil(self, start: int, nbytes: int) -> None:
        if self.poison and nbytes:
            args = start, 0xFF, nbytes
            launch = native.call(native.address(ctypes.memset), args, starts_threads=False)
            self.launches.append(launch or functools.partial(ctypes.memset, *args))

    def allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.collect()
        tensor = self.arena.allocate(shape, strides, dtype)
        self.own.add(tensor.untyped_storage())
        self.spoil(data_ptr(tensor), tensor.untyped_storage().nbytes())
        return tensor

    def allocate_all(self, predicted: Any) -> Any:
        if isinstance(predicted, list):
            return [self.allocate_all(item) for item in predicted]
        return self.allocate(*predicted) if isinstance(predicted, Buffer) else predicted

    def held(self, value: Any) -> Any:
        """`value` with each tensor replaced by its address."""
        if isinstance(value, Tensor):
            is_usual = value.numel() and not (value.is_conj() or value.is_neg())
            return _tensor_at(data_ptr(value), value.shape, value.stride(), value.dtype) if is_usual else alias(value)
        return type(value)(map(self.held, value)) if type(value) in (list, tuple) else value

    def record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        held = {name: self.held(value) for name, value in kwargs.items()}
        self.launches.append(functools.partial(function, *self.held(args), **held))

    def record_compiled(self, kernel: Callable[..., Any], /, *args: Any) -> None:
        """A launch of Inductor's. Inside a split op it may use tensors that the op found for itself."""
        if self.tracking:
            self.note(tensors_in(args), ())
        function = _torch.c_kernel(kernel)
        addresses = [data_ptr(arg) if isinstance(arg, Tensor) else arg for arg in args]
        if launch := function and native.call(native.address(function), addresses, self.needs_threads(kernel, args)):
            self.launches.append(launch)
        else:
            self.record(kernel, *args)

    def needs_threads(self, kernel: Any, args: Sequence[Any]) -> bool:
        """One with little to do runs alone. Of a tensor from outside that it only writes, it writes a slot."""
        reads = _torch.arguments_read(kernel)
        if reads is None or len(reads) != len(args):
            return True
        tensors = [(arg, read) for arg, read in zip(args, reads.decode(), strict=True) if isinstance(arg, Tensor)]
        return sum(t.numel() for t, read in tensors if read == "1" or t.untyped_storage() in self.own) > _LITTLE_WORK

    def record_product(self, name: str, /, *operands: Tensor, out: Tensor, **factors: Any) -> None:
        self.note([*operands, out], [out])
        self.launches.append(native.product(name, *self.held(operands), out=self.held(out), **factors))

    def launch(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = _torch.op_name(op)
        self.check_devices(op, tensors_in((args, kwargs)), kwargs)
        if name == "aten::lift_fresh":  # a constant: the graph owns it, and works on a copy
            result = self.allocate(args[0].shape, args[0].stride(), args[0].dtype)
            self.launches.append(functools.partial(self.held(result).copy_, args[0]))
            return result
        if op.is_view or name in _VIEWS or (torch.Tag.inplace_view in op.tags and "resize" not in name):
            return op(*args, **kwargs)
        if op.namespace in registry.COLLECTIVE_NAMESPACES and (result := self.collective(op, args, kwargs)) is not None:
            return result
        info = registry.OPS.get(name)
        function = info.plain if info and info.plain else _torch.fastest_call(op)
        shapes = _predict(op, args, kwargs)
        several = isinstance(shapes, tuple) and not isinstance(shapes, Buffer)
        results = list(shapes) if several else [shapes]
        fresh = []
        for index, written in enumerate(_torch.returned_args(op)):
            if written is None:
                results[index] = self.allocate_all(results[index])
                fresh.append(index)
            else:
                predicted, results[index] = results[index], _torch.named_args(op, args, kwargs)[written]
                if isinstance(predicted, Buffer) and tuple(predicted.shape) != results[index].shape:
                    raise CaptureError(f"{name} resizes its argument `{written}`")
        outputs = [results[index] if index in fresh else None for index in range(len(results))]
        if name in _ALLOCATIONS:
            pass
        elif info and info.bind and not kwargs:
            self.launches += info.bind(*self.held(outputs[: len(fresh)]), *self.held(args))
        elif not tensors_in(outputs):
            self.record(function, *args, **kwargs)
        elif name in _COPIES and args[0].layout is torch.strided:
            self.record(Tensor.copy_, outputs[0], args[0])
        elif op.namespace == "aten" and (into := _torch.out_form(op)):
            self.record(into, *args, **kwargs, out=outputs[0])
        else:
            collective = op.namespace in registry.COLLECTIVE_NAMESPACES
            self.record(_store, function, collective, outputs if len(outputs) > 1 else outputs[0], *args, **kwargs)
        return tuple(results) if several else results[0]

    def collective(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Each collective is waited for in its own launch. Returns None for those that make a new tensor."""
        name = _torch.op_name(op)
        if name.endswith("::wait_tensor"):
            self.record(op, *args)
            return args[0]
        if op.namespace != "c10d":
            return None
        self.record(_send, op, *args, **kwargs)
        count = len(_torch.returned_args(op))
        return (*args[: count - 1], _torch.finished_work()) if count > 1 else _torch.finished_work()


def _store(function: Callable[..., Any], wait: bool, outputs: Any, /, *args: Any, **kwargs: Any) -> None:
    result = function(*args, **kwargs)
    if wait:
        _torch.tree_map_only(Tensor, _torch.wait_tensor, result)
    copy_results(outputs, result)


def _send(op: _torch.OpOverload, /, *args: Any, **kwargs: Any) -> None:
    result = op(*args, **kwargs)
    _torch.wait_for(result[-1] if isinstance(result, tuple) else result)


@functools.lru_cache(1 << 14)
def _tensor_at(address: int, shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """It owns no memory. Graphs of all sizes use the same few."""
    return _torch.tensor_at(address, span(shape, strides) * dtype.itemsize, shape, strides, dtype, torch.device("cpu"))


def _predict(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The op's result with a Buffer for each tensor, found without running it."""
    known = _predictions_for(op, torch.get_default_dtype(), _signature(args), _signature(list(kwargs.items())))
    if not known:
        result = _torch.run_on_fakes(op, args, kwargs)
        known.append(_torch.tree_map_only(Tensor, lambda t: Buffer(tuple(t.shape), t.stride(), t.dtype), result))
    return known[0]


@functools.lru_cache(4096)
def _predictions_for(*signature: Any) -> list[Any]:
    """Empty at first. The call's own tensors must not be part of a key."""
    return []


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), None if isinstance(value, torch.Generator | torch.ScriptObject) else value

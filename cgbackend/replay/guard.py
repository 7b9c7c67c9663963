"""What both engines watch for during a capture: anything that a replay would not repeat."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cgbackend import _torch, registry
from cgbackend.replay.engine import CaptureError

_THREAD = threading.local()
_PATCH_LOCK = threading.Lock()
_UNDO: list[tuple[type, str, Any]] = []
_captures = 0


class Guard(_torch.OpMode):
    """Checks each op and hands it to `launch`. Composite ops and foreign Python ops are opened first."""

    def __init__(self, device: torch.device, collectives: bool) -> None:
        super().__init__()
        self.device, self.collectives = device, collectives
        self.own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.hidden: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()
        self.tracking = False

    def launch(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def on_address(self, tensor: Tensor) -> None:
        """Something outside the dispatcher, such as a Triton launcher, takes the tensor's address."""
        self.note([tensor], written=[tensor])

    def on_op(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, namespace = _torch.op_name(op), op.namespace
        if namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        ours = namespace == "cgbackend"
        collective = namespace in registry.COLLECTIVE_NAMESPACES
        if collective and not self.collectives:
            raise CaptureError(f"{name} is a collective; declare the op that calls it with collective=True")
        if _torch.is_composite(op):
            with self:
                return _torch.expand_composite(op, args, kwargs)
        if not (ours or collective or namespace in registry.NATIVE_NAMESPACES) and _torch.has_python_kernel(
            op, self.device
        ):
            with self:
                return _torch.run_kernel(op, self.device, args, kwargs)
        if registry.reads_host(op, args, kwargs):
            raise CaptureError(f"{name} reads a tensor's value on the host")
        inputs = tensors_in((args, kwargs))
        if name == "aten::lift_fresh" and self.device.type == "cuda" and inputs[0].is_cuda:
            raise CaptureError("torch.tensor() copies from the host")
        # A Python number in an op's arguments becomes a 0-d CPU tensor. Like the number, it is frozen.
        devices = {t.device.type for t in inputs if t.dim() or not t.is_cpu or t.untyped_storage() not in self.own}
        if name != "aten::scalar_tensor" and (kwargs.get("device") or not inputs):
            devices.add(torch.device(kwargs.get("device") or "cpu").type)
        if not op.is_view and devices - {self.device.type}:
            raise CaptureError(f"{name} works on another device than {self.device}")
        if name != "aten::lift_fresh":
            self.note(inputs, _torch.written_tensors(op, args, kwargs))
        with paused():
            result = self.launch(op, args, kwargs)
        given = [tensor.untyped_storage() for tensor in inputs if name != "aten::lift_fresh"]
        self.own.update(s for t in tensors_in(result) if (s := t.untyped_storage()) not in given)
        return result

    def note(self, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        for tensor in tensors if self.tracking else ():
            storage = tensor.untyped_storage()
            if storage not in self.own and storage.nbytes():
                self.hidden[storage] = self.hidden.get(storage) or any(tensor is other for other in written)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        cached = torch.is_autocast_cache_enabled()
        _patch()
        try:
            _THREAD.guard = self
            torch.set_autocast_cache_enabled(False)  # a cached cast would be read after it was freed
            with torch.no_grad(), self:
                yield
        finally:
            _THREAD.guard = None
            torch.set_autocast_cache_enabled(cached)
            _unpatch()


def tracked(fn: Callable[..., Any], /, *args: Any) -> Any:
    """Call `fn`. During a capture, note the tensors that it uses and was not given."""
    guard = getattr(_THREAD, "guard", None)
    if guard is None or guard.tracking:
        return fn(*args)
    guard.own.update(tensor.untyped_storage() for tensor in tensors_in(args))
    guard.tracking = True
    try:
        return fn(*args)
    finally:
        guard.tracking = False


def capturing() -> bool:
    return getattr(_THREAD, "guard", None) is not None


@contextlib.contextmanager
def paused() -> Iterator[None]:
    guard, _THREAD.guard = getattr(_THREAD, "guard", None), None
    try:
        yield
    finally:
        _THREAD.guard = guard


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def _watched(name: str) -> Callable[..., Any]:
    original = getattr(Tensor, name)

    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        guard = getattr(_THREAD, "guard", None)
        if guard is not None and name == "data_ptr":
            guard.on_address(tensor)
        elif guard is not None:
            raise CaptureError(f"{name}() reads a tensor's value on the host")
        return original(tensor, *args, **kwargs)

    return method


def _patch() -> None:
    """These calls bypass the dispatcher. While any thread captures they are replaced, and act on that thread only."""
    global _captures
    with _PATCH_LOCK:
        _captures += 1
        if _captures == 1:
            methods = [(Tensor, name, _watched(name)) for name in ("tolist", "numpy", "data_ptr")]
            for owner, name, method in (*methods, _torch.inductor_call_patch()):
                _UNDO.append((owner, name, vars(owner).get(name)))
                setattr(owner, name, method)


def _unpatch() -> None:
    global _captures
    with _PATCH_LOCK:
        _captures -= 1
        while _UNDO and not _captures:
            owner, name, original = _UNDO.pop()
            delattr(owner, name) if original is None else setattr(owner, name, original)

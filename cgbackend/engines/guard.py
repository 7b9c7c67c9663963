"""What both engines watch for during a capture: anything that a replay would not repeat."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.engines.engine import CaptureError
from cgbackend.engines.undo import run_and_undo
from cgbackend.ops import registry
from cgbackend.scope import forking

THREAD = threading.local()
_PATCH_LOCK = forking.new_lock()
_ORIGINALS: dict[tuple[type, str], Any] = {}
_WATCHING: set["Guard"] = set()


class Guard(_torch.OpMode):
    """Checks each op and hands it to `launch`. Composite ops and foreign Python ops are opened first."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device, collectives: bool) -> None:
        super().__init__()
        self.device, self.collectives = device, collectives
        self.own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.hidden: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()
        self.tracking = False

    def launch(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def check_devices(self, op: _torch.OpOverload, operands: Sequence[Tensor], kwargs: dict[str, Any]) -> None:
        devices = {tensor.device.type for tensor in operands}
        if kwargs.get("device") or not operands:
            devices.add(torch.device(kwargs.get("device") or "cpu").type)
        if not op.is_view and devices - {self.device.type}:
            raise CaptureError(f"{_torch.op_name(op)} works on another device than {self.device}")

    def on_address(self, tensor: Tensor) -> None:
        """Something outside the dispatcher, such as a Triton launcher, takes the tensor's address."""
        self.note([tensor], written=[tensor])

    def on_op(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(op, _torch.HigherOrderOperator):
            return self.on_higher_order_op(op, args, kwargs)
        name, namespace = _torch.op_name(op), op.namespace
        if namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        is_known = namespace == "cgbackend" or name in registry.STATELESS_OPS
        collective = namespace in registry.COLLECTIVE_NAMESPACES
        if collective and not self.collectives:
            raise CaptureError(f"{name} is a collective; declare the op that calls it with collective=True")
        if _torch.is_composite(op):
            with self:
                return _torch.expand_composite(op, args, kwargs)
        if not (is_known or collective or namespace in registry.NATIVE_NAMESPACES) and _torch.has_python_kernel(
            op, self.device
        ):
            with self:
                return _torch.run_kernel(op, self.device, args, kwargs)
        if registry.reads_host(op, args, kwargs):
            raise CaptureError(f"{name} reads a tensor's value on the host")
        if name in ("aten::resize_", "aten::resize_as_") and _outgrows_its_contents(*args[:2]):
            raise CaptureError(f"{name} moves a tensor's contents, which a capture would lose")
        inputs = tensors_in((args, kwargs))
        if name != "aten::lift_fresh":
            self.note(inputs, _torch.written_tensors(op, args, kwargs))
        result = self.unwatched(self.launch, op, args, kwargs)
        given = [tensor.untyped_storage() for tensor in inputs if name != "aten::lift_fresh"]
        self.own.update(s for t in tensors_in(result) if (s := t.untyped_storage()) not in given)
        return result

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the engine's own code, which may take addresses."""
        THREAD.guard = None
        try:
            return function(*args, **kwargs)
        finally:
            THREAD.guard = self

    def on_higher_order_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _torch.is_triton_launch(op) or self.device.type != "cuda":
            raise CaptureError(f"{op.name()} runs Python that a replay would not repeat")
        if not all(tensor.is_cuda for tensor in tensors_in(kwargs)):
            raise CaptureError(f"a Triton kernel takes a tensor that is not on {self.device}")
        return op(*args, **kwargs)

    def note(self, tensors: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        for tensor in tensors if self.tracking else ():
            storage = tensor.untyped_storage()
            if storage not in self.own and storage.nbytes():
                self.hidden[storage] = self.hidden.get(storage) or any(tensor is other for other in written)

    def watch(self, fn: Callable[..., Any], buffers: Sequence[Tensor]) -> Any:
        """Call `fn(*buffers)` under this guard."""
        self.own.update(tensor.untyped_storage() for tensor in buffers)
        cached, grad, modes = torch.is_autocast_cache_enabled(), torch.is_grad_enabled(), _torch.count_modes()

        def work() -> Any:
            _patch(self)
            THREAD.guard = self
            # A cached cast would be read after it was freed. Outside autocast the flag is left alone, as a change
            # makes a compiled function in a split op compile again, which a capture forbids.
            if torch.is_autocast_enabled(self.device.type):
                torch.set_autocast_cache_enabled(False)
            torch.set_grad_enabled(False)
            with self:
                return fn(*buffers)

        def undo() -> None:
            _torch.leave_modes(modes)
            torch.set_grad_enabled(grad)
            torch.set_autocast_cache_enabled(cached)
            THREAD.guard = None
            _unpatch(self)

        return run_and_undo(work, undo)


def tracked(fn: Callable[..., Any], /, *args: Any) -> Any:
    """Call `fn`. During a capture, note the tensors that it uses and was not given."""
    guard = getattr(THREAD, "guard", None)
    if guard is None or guard.tracking:
        return fn(*args)
    guard.own.update(tensor.untyped_storage() for tensor in tensors_in(args))
    guard.tracking = True
    try:
        return fn(*args)
    finally:
        guard.tracking = False


def capturing() -> bool:
    return getattr(THREAD, "guard", None) is not None


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def _outgrows_its_contents(tensor: Tensor, shape: Tensor | Sequence[int]) -> bool:
    count = math.prod(shape.shape if isinstance(shape, Tensor) else shape)
    return 0 < tensor.untyped_storage().nbytes() < (tensor.storage_offset() + count) * tensor.element_size()


def _watched(name: str) -> Callable[..., Any]:
    original = getattr(Tensor, name)

    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        guard = getattr(THREAD, "guard", None)
        if guard is not None and name == "data_ptr":
            guard.on_address(tensor)
        elif guard is not None:
            raise CaptureError(f"{name}() reads a tensor's value on the host")
        return original(tensor, *args, **kwargs)

    return method


def _resize_storage(storage: torch.UntypedStorage, nbytes: int) -> Any:
    if capturing():  # it would free the contents now, and the writes that restore them are only recorded
        raise CaptureError("a storage is resized, which a replay would not repeat")
    return super(torch.UntypedStorage, storage).resize_(nbytes)


def _patch(guard: Guard) -> None:
    """These calls bypass the dispatcher. While any thread captures they are replaced, and act on that thread only."""
    with _PATCH_LOCK:
        if not _WATCHING:
            methods = [(Tensor, name, _watched(name)) for name in ("tolist", "numpy", "data_ptr")]
            resizing = torch.UntypedStorage, "resize_", _resize_storage
            for owner, name, method in (*methods, resizing, _torch.inductor_call_patch()):
                _ORIGINALS.setdefault((owner, name), vars(owner).get(name))
                setattr(owner, name, method)
        _WATCHING.add(guard)


def _unpatch(guard: Guard) -> None:
    with _PATCH_LOCK:
        _WATCHING.discard(guard)
        if _WATCHING:
            return
        for (owner, name), original in _ORIGINALS.items():
            if original is not None:
                setattr(owner, name, original)
            elif name in vars(owner):  # the method is inherited
                delattr(owner, name)
        _ORIGINALS.clear()

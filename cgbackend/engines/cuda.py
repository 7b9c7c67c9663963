"""The CUDA engine: one pool and one capture stream for each device. docs/cuda.md gives the reasons for its rules."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from cgbackend import _torch, background
from cgbackend.engines import cudart
from cgbackend.engines.cuda_graphs import Graph, RuntimeGraph, TorchGraph
from cgbackend.engines.engine import Buffer, Captured, CaptureError, Engine
from cgbackend.engines.guard import Guard, tensors_in
from cgbackend.engines.undo import run_and_undo
from cgbackend.ops import registry
from cgbackend.scope import collector, forking

T = TypeVar("T")

_UPLOADED = {
    "aten::_to_copy": (0,),
    "aten::copy_": (1,),
    "aten::index": (1,),
    "aten::index_put": (1, 2),
    "aten::index_put_": (1, 2),
    "aten::_index_put_impl_": (1, 2),
}
"""The ops that copy CPU tensors to the GPU, each with the positions of those arguments."""
_CAPTURING = forking.new_lock()
MOST_SECONDS_HELD_BACK = 30
"""A capture is far shorter, unless it is waiting for the very thread that it holds back."""


@contextlib.contextmanager
def _between_captures() -> Iterator[None]:
    """A wait for the whole device, as in an autotuner, would fail during any thread's capture, and spoil it."""
    has_lock = _CAPTURING.acquire(timeout=MOST_SECONDS_HELD_BACK)
    try:
        yield
    finally:
        if has_lock:
            _CAPTURING.release()


@functools.cache
def _hold_back_device_waits() -> None:
    _torch.around_device_waits(_between_captures)


class CUDAEngine(Engine):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        _hold_back_device_waits()
        self.unfit_allocator = _torch.allocator_without_pools()
        self.graph_type: type[RuntimeGraph | TorchGraph] = TorchGraph
        if _torch.CAPTURE_TAKES_GENERATOR:
            self.graph_type = RuntimeGraph
        self.last_stream = torch.cuda.current_stream(device)
        self.stream = self._new_stream()  # a freed block serves only its own stream, so all captures use one
        self.blas_pool = torch.cuda.graph_pool_handle()
        self.blas_uses = 0
        self.pool: Any = None
        self.pin: Graph | None = None

    def _new_stream(self) -> torch.cuda.Stream:
        """`torch.cuda.Stream()` hands out the same few in turn, and their users would share our cuBLAS workspace."""
        with torch.cuda.device(self.device):
            return torch.cuda.ExternalStream(cudart.new_stream(), self.device)

    def capture(self, fn: Callable[..., Any], buffers: Sequence[Buffer] = (), collectives: bool = False) -> Captured:
        if self.pin is None:  # capturing into a pool whose graphs have all died is an error
            self.pool = torch.cuda.graph_pool_handle()
            pin = self.graph_type(self.stream, self.pool)
            self._record(pin, lambda: None)
            self.pin = pin
        graph = self.graph_type(self.stream, self.pool)
        guard = _CUDAGuard(graph, collectives)

        def work() -> Captured:
            inputs = [torch.empty_strided(*buffer[:2], dtype=buffer.dtype, device=self.device) for buffer in buffers]
            result = guard.watch(fn, inputs)
            return Captured(graph.replay, inputs, result, dict(guard.hidden))

        return self._record(graph, work)

    def _record(self, graph: Graph, fn: Callable[[], T]) -> T:
        device, stream = torch.cuda.current_device(), torch.cuda.current_stream(self.device)
        visible = _torch.uploads_are_visible()

        def work() -> T:
            collector.pause(graph)  # a graph that the collector found would be destroyed in mid-capture
            _torch.set_uploads_visible(True)
            self.stream.wait_stream(stream)
            torch.cuda.set_stream(self.stream)
            self._prepare_blas()
            graph.begin()
            result = fn()
            graph.end()
            return result

        def undo() -> None:
            graph.abandon()
            _torch.stop_allocating_to_pool(self.device, self.blas_pool)
            torch.cuda.set_stream(stream)
            stream.wait_stream(self.stream)
            torch.cuda.set_device(device)
            _torch.set_uploads_visible(visible)
            collector.resume(graph)

        with _CAPTURING, background.paused():
            return run_and_undo(work, undo)

    def _prepare_blas(self) -> None:
        """Make this thread's handles, which a capture forbids, and their workspaces for the capture stream.

        Graphs hold a workspace by address, and anyone may have torch drop them all. In a pool that outlives the graphs
        and serves nothing else, a dropped one stays valid.
        """
        _torch.allocate_to_pool(self.device, self.blas_pool)
        self.blas_uses += 1
        torch.cuda.current_blas_handle()
        square = torch.empty(16, 16, dtype=torch.float16, device=self.device)
        torch.addmm(square[0], square, square)  # with a bias it goes to cuBLASLt, which may have its own workspace
        _torch.stop_allocating_to_pool(self.device, self.blas_pool)

    def before_use(self) -> None:
        current = torch.cuda.current_stream(self.device)
        if current != self.last_stream:
            current.wait_stream(self.last_stream)
            self.last_stream = current

    def pool_bytes(self) -> int:
        return _bytes_in(self.pool, "total_size")

    def release(self) -> None:
        torch.cuda.synchronize(self.device)
        self.pin = None
        if self.blas_uses and not _bytes_in(self.blas_pool, "allocated_size"):  # torch has dropped the workspaces
            for _ in range(self.blas_uses):
                _torch.release_pool(self.device, self.blas_pool)
            self.blas_pool, self.blas_uses = torch.cuda.graph_pool_handle(), 0
        torch.cuda.empty_cache()
        if self.pool_bytes():  # a library may have left the stream's workspace there, which nothing protects now
            self.stream = self._new_stream()
        self.pool = None

    def unavailable(self) -> bool:
        return self.user == threading.get_ident() or torch.cuda.is_current_stream_capturing()


def _bytes_in(pool: Any, kind: str) -> int:
    segments = torch.cuda.memory_snapshot() if pool is not None else []
    return sum(segment[kind] for segment in segments if tuple(segment["segment_pool_id"]) == tuple(pool))


class _CUDAGuard(Guard):
    """A graph records no work on the host. Only constants may be there: numbers and lists that became tensors."""

    def __init__(self, graph: Graph, collectives: bool) -> None:
        super().__init__(graph.device, collectives)
        self.graph, self.caller_stream = graph, torch.cuda.current_stream(graph.device)
        self.constants: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def launch(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, inputs = _torch.op_name(op), tensors_in((args, kwargs))
        random = registry.is_random(op, _torch.named_args(op, args, kwargs))
        asked = torch.device(kwargs.get("device") or (inputs[0].device if inputs else "cpu"))
        from_constants = name in ("aten::lift_fresh", "aten::scalar_tensor") or (
            bool(inputs) and all(map(self.is_constant, inputs))
        )
        if asked.type == "cpu" and from_constants and not random:
            result = op(*args, **kwargs)
            self.constants.update(tensor.untyped_storage() for tensor in tensors_in(result))
            return result
        for position in _UPLOADED.get(name, ()):
            uploaded = _torch.tree_map_only(Tensor, self.upload, args[position])
            args = (*args[:position], uploaded, *args[position + 1 :])
        # A 0-d constant is passed to a kernel by value. Like a Python number, it is frozen.
        written = _torch.written_tensors(op, args, kwargs)
        operands = [t for t in tensors_in((args, kwargs)) if t.dim() or not self.is_constant(t)]
        self.check_devices(op, operands + written, kwargs)
        return self.graph.draw(op, args, kwargs) if random else op(*args, **kwargs)

    def is_constant(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and tensor.untyped_storage() in self.constants

    def upload(self, tensor: Tensor) -> Tensor:
        """A constant is copied to the GPU once, now, and the graph keeps the copy."""
        if not self.is_constant(tensor):
            return tensor
        if self.tracking and tensor.numel():
            raise CaptureError("a split op copies values from the host, where they may change")
        with ThreadPoolExecutor(1) as other_thread:  # this thread may not wait for a copy while it captures
            copy = other_thread.submit(self._copy, tensor).result()
        self.graph.constants.append(copy)
        return copy

    def _copy(self, tensor: Tensor) -> Tensor:
        with torch.cuda.stream(self.caller_stream):
            return tensor.to(self.device)

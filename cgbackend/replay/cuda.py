"""The CUDA engine: `torch.cuda.CUDAGraph`, one pool and one capture stream for each device."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from cgbackend import _torch, collector
from cgbackend.replay.engine import Buffer, Captured, Engine
from cgbackend.replay.guard import Guard


class CUDAEngine(Engine):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.stream = torch.cuda.Stream(device)  # a freed block serves only its own stream, so all captures use one
        self.last_stream = torch.cuda.current_stream(device)
        self.pool: Any = None
        self.pin: torch.cuda.CUDAGraph | None = None

    def capture(self, fn: Callable[..., Any], buffers: Sequence[Buffer] = (), collectives: bool = False) -> Captured:
        with torch.cuda.device(self.device):
            if self.pin is None:  # capturing into a pool whose graphs have all died is an error
                self.pool = torch.cuda.graph_pool_handle()
                # The first graph makes the generator's capture state, which every later graph writes in its own mode.
                with _torch.inference_mode(False), self._capturing() as pin:
                    pass
                self.pin = pin
            guard = Guard(self.device, collectives)
            torch.cuda.current_blas_handle()  # each thread makes its own on first use, which a capture forbids
            with self._capturing() as graph:
                inputs = [
                    torch.empty_strided(*buffer[:2], dtype=buffer.dtype, device=self.device) for buffer in buffers
                ]
                guard.own.update(tensor.untyped_storage() for tensor in inputs)
                with guard.watching():
                    result = fn(*inputs)
        return Captured(graph.replay, inputs, result, dict(guard.hidden))

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Not `torch.cuda.graph`, which synchronises and empties the caches on each entry."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self.stream.wait_stream(current)
        try:
            # cuBLAS then takes its workspace from the pool, where nobody else can free it under a graph.
            _torch.clear_blas_workspaces()
            # A graph that the collector found would be destroyed in mid-capture.
            with collector.paused(), torch.cuda.stream(self.stream), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    yield graph
                except BaseException:
                    self._abandon(graph)
                    raise
                graph.capture_end()
        finally:
            _torch.clear_blas_workspaces()
            current.wait_stream(self.stream)

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has invalidated the capture, and torch stopped before its own clean-up. An empty capture that
            # ends well takes the default generator out of capture mode.
            _torch.stop_allocating_to_pool(self.device, self.pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(self.pool, capture_error_mode="thread_local")
            empty.capture_end()

    def before_use(self) -> None:
        current = torch.cuda.current_stream(self.device)
        if current != self.last_stream:
            current.wait_stream(self.last_stream)
            self.last_stream = current

    def pool_bytes(self) -> int:
        segments = torch.cuda.memory_snapshot() if self.pool is not None else []
        return sum(s["total_size"] for s in segments if tuple(s["segment_pool_id"]) == tuple(self.pool))

    def release(self) -> None:
        torch.cuda.synchronize(self.device)
        self.pool = self.pin = None
        torch.cuda.empty_cache()

    def unavailable(self) -> bool:
        return super().unavailable() or torch.cuda.is_current_stream_capturing()

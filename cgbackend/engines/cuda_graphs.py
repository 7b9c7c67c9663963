"""Two ways to record a stream's launches: torch's `CUDAGraph`, and the CUDA runtime directly."""

import abc
import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.engines import cudart
from cgbackend.engines.engine import alias, copy_results


class Graph(abc.ABC):
    """`stream` is the current stream from `begin` until `end` or `abandon`."""

    def __init__(self, stream: torch.cuda.Stream, pool: Any) -> None:
        self.device, self.stream, self.pool = stream.device, stream.cuda_stream, pool
        self.constants: list[Tensor] = []
        """Tensors outside the pool that live as long as the graph."""

    @abc.abstractmethod
    def begin(self) -> None: ...

    @abc.abstractmethod
    def end(self) -> None: ...

    @abc.abstractmethod
    def replay(self) -> None: ...

    def draw(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record an op that draws random numbers."""
        return op(*args, **kwargs)

    def abandon(self) -> None:
        """Leave nothing of an unfinished capture behind. After `end`, it does nothing."""
        if cudart.is_capturing(self.stream):
            with contextlib.suppress(RuntimeError):  # CUDA has invalidated it
                cudart.destroy(cudart.end_capture(self.stream))
        _torch.stop_allocating_to_pool(self.device, self.pool)


class TorchGraph(Graph):
    """Not `torch.cuda.graph`, which synchronises and empties the caches on each entry."""

    def __init__(self, stream: torch.cuda.Stream, pool: Any) -> None:
        super().__init__(stream, pool)
        self.graph = torch.cuda.CUDAGraph()

    def begin(self) -> None:
        with _torch.inference_mode(False):  # it may make the generator's tensors, which every later graph writes
            self.graph.capture_begin(self.pool, capture_error_mode="thread_local")

    def end(self) -> None:
        if not self._try_to_end():
            raise RuntimeError("CUDA invalidated the capture: something in it waited for the device or read from it")

    def replay(self) -> None:
        self.graph.replay()

    def abandon(self) -> None:
        if cudart.is_capturing(self.stream):
            self._try_to_end()
        super().abandon()

    def _try_to_end(self) -> bool:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                self.graph.capture_end()
            except torch.AcceleratorError:
                # Some releases of torch stop here, with their allocators and generator still in capture mode. Given
                # an empty capture to end in place of the invalid one, they finish their clean-up.
                cudart.begin_capture(self.stream)
                with contextlib.suppress(RuntimeError):
                    self.graph.capture_end()
                return False
        return True


class RuntimeGraph(Graph):
    """It leaves the generator to other threads: each random op runs uncaptured, between two CUDA graphs."""

    def __init__(self, stream: torch.cuda.Stream, pool: Any) -> None:
        super().__init__(stream, pool)
        self.launches: list[Callable[[], None]] = []

    def begin(self) -> None:
        _torch.allocate_to_pool(self.device, self.pool)
        weakref.finalize(self, _torch.release_pool, self.device, self.pool).atexit = False
        cudart.begin_capture(self.stream)

    def end(self) -> None:
        self._end_part()
        _torch.stop_allocating_to_pool(self.device, self.pool)

    def replay(self) -> None:
        with torch.cuda.device(self.device.index):
            for launch in self.launches:
                launch()

    def draw(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def allocate(fake: Tensor) -> Tensor:
            return torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=self.device)

        def hold(tensor: Tensor) -> Tensor:
            return alias(tensor) if tensor.is_cuda else tensor

        if written := _torch.returned_args(op)[0]:
            result, outputs = _torch.named_args(op, args, kwargs)[written], None
        else:
            result = outputs = _torch.tree_map_only(Tensor, allocate, _torch.run_on_fakes(op, args, kwargs))
        self._end_part()
        self.launches.append(functools.partial(_draw, op, *_torch.tree_map_only(Tensor, hold, (args, kwargs, outputs))))
        cudart.begin_capture(self.stream)
        return result

    def _end_part(self) -> None:
        graph = cudart.end_capture(self.stream)
        weakref.finalize(self, cudart.destroy, graph).atexit = False
        self.launches.append(functools.partial(_launch, graph, self.device))


def _launch(graph: cudart.Handle, device: torch.device) -> None:
    cudart.launch(graph, _torch.current_stream_handle(device))


def _draw(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> None:
    with _torch.inference_mode(True), _torch.no_autocast():  # the op was recorded below autocast and autograd
        copy_results(outputs, op(*args, **kwargs))

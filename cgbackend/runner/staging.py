"""A Runner's fixed buffers: check a step's tensors, copy them in, and reset the filler."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cgbackend import _torch
from cgbackend.config import Config
from cgbackend.dispatch import Batch
from cgbackend.dispatch.batch import is_present, is_set
from cgbackend.memo import remembered
from cgbackend.runner.inputs import Live, PerRequest, PerToken, RequestOffsets, Staged

_MAX_VIEWS = 4096
_ALIGNMENT = 256
"""Of each column, in bytes. Inductor copies an input that is not aligned to 16."""
_MAX_GAP = 1 << 17
"""Unused bytes between two columns are sent along with them, up to this many. Beyond, each gets a copy of its own."""

Write = tuple["Column", Tensor, Tensor | None, float]
"""A column, its view for this step, the step's tensor and the filler."""


class Column:
    """One input's buffer. Every size is a contiguous view from its start, so all graphs see one aligned address."""

    def __init__(self, name: str, declared: Staged, capacity: int, memory: Tensor, start: int) -> None:
        """`memory` begins `start` bytes into the allocation that all columns share."""
        self.name, self.declared, self.capacity = name, declared, capacity
        self.memory, self.start, self.device = memory, start, memory.device
        self.per_token, self.extra = isinstance(declared, PerToken), int(isinstance(declared, RequestOffsets))
        self.shape_for = functools.lru_cache(_MAX_VIEWS)(declared.shape_for)
        self.views: dict[int, Tensor] = {}
        self._kept_parts = remembered(self._parts_of_kept_view)

    def _allocate(self, rows: int) -> Tensor:
        with _torch.inference_mode(False):
            return torch.empty(math.prod(self.declared.shape_for(rows)), dtype=self.declared.dtype, device=self.device)

    def rows(self, num_tokens: int, num_reqs: int) -> int:
        return num_tokens if self.per_token else num_reqs + self.extra

    def view(self, rows: int) -> Tensor:
        view = self.views.get(rows)
        if view is None:
            shape = self.declared.shape_for(rows)
            memory = self.memory if rows <= self.capacity else self._allocate(rows)
            view = _torch.over_storage(memory, shape)
            _torch.mark_dynamic(view, self.declared.axis)
            if rows <= self.capacity:
                self.views[rows] = view
        return view

    def split(self, view: Tensor, real: int) -> tuple[Tensor, Tensor]:
        """The real rows and the filler rows."""
        axis = self.declared.axis
        return view.narrow(axis, 0, real), view.narrow(axis, real, view.size(axis) - real)

    def place(self, view: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor | None]:
        """The part of `view` that takes a tensor of this shape, and the part to set to filler before that, if any."""
        padded = view.shape
        if shape == padded:
            return view, None
        rows = padded[self.declared.axis]
        return self._kept_parts(rows, shape) if rows <= self.capacity else self._parts(view, shape)

    def _parts_of_kept_view(self, rows: int, shape: torch.Size) -> tuple[Tensor, Tensor]:
        return self._parts(self.view(rows), shape)

    def _parts(self, view: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
        real, filler = self.split(view, shape[self.declared.axis])
        is_narrow = real.shape != shape
        return (real.narrow(-1, 0, shape[-1]), view) if is_narrow else (real, filler)

    def wrapped(self, indices: Tensor | None, num_tokens: int) -> Tensor | None:
        """Indices of token rows, with none negative."""
        if indices is None or not indices.numel():
            return indices
        if not indices.is_cpu:  # looking would wait for the device, so indexing does the check there
            return torch.arange(num_tokens, dtype=indices.dtype, device=indices.device)[indices]
        rows = indices.flatten().tolist()
        lowest, highest = min(rows), max(rows)
        if lowest < -num_tokens or highest >= num_tokens:
            raise IndexError(f"input {self.name} picks rows {lowest} to {highest} of a step of size {num_tokens}")
        return indices if lowest >= 0 else indices.remainder(num_tokens)

    def check(self, tensor: Any, batch: Batch) -> None:
        name, declared = self.name, self.declared
        if not isinstance(tensor, Tensor):
            raise TypeError(f"input {name} must be a tensor; got {type(tensor).__name__}")
        if tensor.dtype is not declared.dtype:
            raise TypeError(f"input {name} is declared {declared.dtype}, but is {tensor.dtype}")
        if not tensor.is_cpu and tensor.device != self.device:
            raise ValueError(f"input {name} is on {tensor.device}, but the Runner is on {self.device}")
        wanted = self.shape_for(self.rows(batch.num_tokens, batch.num_reqs))
        if tensor.shape != wanted:
            self._check_shape(tuple(tensor.shape), wanted, batch)
        if self.extra and tensor.is_cpu:  # on a GPU, looking would wait for the device
            offsets = tensor.tolist()
            if batch.uniform_decode and batch.num_reqs:
                fits = offsets == list(range(0, batch.num_tokens + 1, batch.num_tokens // batch.num_reqs))
            else:
                fits = offsets[0] == 0 and offsets[-1] == batch.num_tokens and offsets == sorted(offsets)
            if not fits:
                steps = "equal steps" if batch.uniform_decode else "steps"
                raise ValueError(f"input {name} must rise in {steps} from 0 to the tokens of {batch}; got {offsets}")

    def check_row_indices(self, tensor: Tensor | None, batch: Batch) -> None:
        """For an input with which the model picks token rows."""
        if tensor is not None and tensor.is_cpu:
            outside = [row for row in tensor.flatten().tolist() if not -batch.num_tokens <= row < batch.num_tokens]
            if outside:
                raise ValueError(f"input {self.name} picks row {outside[0]}, which {batch} does not have")

    def _check_shape(self, shape: tuple[int, ...], wanted: tuple[int, ...], batch: Batch) -> None:
        declared = self.declared
        may_be_short = {declared.axis} if declared.optional else set()
        if declared.width is not None and len(shape) == len(wanted):
            may_be_short.add(len(wanted) - 1)
            if shape[-1] > declared.width:
                raise ValueError(f"input {self.name} is {shape[-1]} wide, but is declared with width={declared.width}")
        if len(shape) != len(wanted) or any(
            size > limit if dim in may_be_short else size != limit
            for dim, (size, limit) in enumerate(zip(shape, wanted, strict=True))
        ):
            kind = type(declared).__name__
            raise ValueError(
                f"input {self.name} ({kind}) must have shape {list(wanted)} for {batch}; got {list(shape)}"
            )


class Staging:
    def __init__(self, inputs: Mapping[str, Staged | Live], config: Config, device: torch.device) -> None:
        if not isinstance(inputs, Mapping) or not any(isinstance(declared, PerToken) for declared in inputs.values()):
            raise ValueError(
                f'inputs must name at least one PerToken, as in {{"input_ids": PerToken()}}; got {inputs!r}'
            )
        for name, declared in inputs.items():
            if not isinstance(name, str) or not name.isidentifier() or name == "plan":
                raise ValueError(f"an input's name must be an identifier other than plan; got {name!r}")
            if not isinstance(declared, PerToken | PerRequest | RequestOffsets | Live):
                raise TypeError(
                    f"input {name} must be PerToken(), PerRequest(), RequestOffsets() or Live(); got {declared!r}"
                )
            if isinstance(declared, Live) and declared.mask is not None and declared.mask not in inputs:
                raise ValueError(f"input {name} has mask={declared.mask!r}, which is not an input")
        self.names = frozenset(inputs)
        self.live = {name: declared for name, declared in inputs.items() if isinstance(declared, Live)}
        self._masks = {declared.mask for declared in self.live.values()}
        staged = {name: declared for name, declared in inputs.items() if isinstance(declared, Staged)}
        columns, memory = _lay_out(staged, config, device)
        self.columns = list(columns.values())
        self._packer = None
        if device.type == "cuda":
            host_columns, host_memory = _lay_out(staged, config, torch.device("cpu"))
            self._packer = _Packer(host_columns, memory, host_memory)

    def check(self, batch: Batch, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Raises before anything has changed. Returns the live inputs as the model will get them."""
        if not self.names.issuperset(tensors):
            unknown = ", ".join(sorted(tensors.keys() - self.names))
            raise ValueError(f"{unknown} is not among the Runner's inputs: {', '.join(sorted(self.names))}")
        for column in self.columns:
            tensor = tensors.get(column.name)
            if tensor is not None:
                column.check(tensor, batch)
            elif batch.num_tokens and not column.declared.optional:
                raise ValueError(f"input {column.name} is missing; pass it, or declare it with optional=True")
        live = dict.fromkeys(self.live)
        for name, declared in self.live.items():
            present = is_set(tensors.get(name)) if name in self._masks else is_present(tensors.get(name))
            if present and (declared.mask is None or is_set(tensors.get(declared.mask))):
                if not batch.live_multimodal:
                    raise ValueError(f"input {name} is live, but {batch} does not say live_multimodal=True")
                live[name] = tensors[name]
        return live

    def views(self, num_tokens: int, num_reqs: int) -> dict[str, Tensor]:
        return {column.name: column.view(column.rows(num_tokens, num_reqs)) for column in self.columns}

    def real_rows(self, views: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
        """Copies of the staged tensors, without their filler rows."""
        with _torch.inference_mode(False):
            return {
                column.name: column.split(views[column.name], column.rows(batch.num_tokens, batch.num_reqs))[0].clone()
                for column in self.columns
            }

    def stage(
        self,
        views: Mapping[str, Tensor],
        tensors: Mapping[str, Any],
        num_tokens: int,
        row_indices: Collection[str] = (),
    ) -> None:
        """Fill `views` with a step's tensors and their filler. The caller may change its tensors straight afterwards.

        The model picks token rows with the inputs in `row_indices`. Padding moves the last row, so their negative
        entries are counted back from `num_tokens` here, and an entry past the real rows is an IndexError.
        """
        # A caller's own capture would record the address of a pinned buffer that lives for one step.
        packs = self._packer is not None and not torch.cuda.is_current_stream_capturing()
        packed, direct = [], []
        for column in self.columns:
            view, tensor = views[column.name], tensors.get(column.name)
            filler = num_tokens if column.extra else column.declared.filler
            if num_tokens and column.name in row_indices:
                tensor, filler = column.wrapped(tensor, num_tokens), filler % num_tokens
            if packs and view.size(column.declared.axis) <= column.capacity:
                packed.append((column, view, tensor, filler))
            else:
                direct.append((column, view, tensor, filler))
        if self._packer is not None and packed:
            self._packer.send(packed)
        if direct:
            _write(direct)


def _write(writes: Iterable[Write]) -> None:
    targets, sources = [], []
    for column, view, tensor, filler in writes:
        if tensor is None:
            view.fill_(filler)
            continue
        target, rest = column.place(view, tensor.shape)
        if rest is not None:
            rest.fill_(filler)
        targets.append(target)
        sources.append(tensor)
    if targets:
        _torch.copy_all(targets, sources)


class _Packer:
    """Lays a step out on the host as it will lie on the GPU, and sends it there in one copy that nobody waits for."""

    def __init__(self, columns: Mapping[str, Column], memory: Tensor, host_memory: Tensor) -> None:
        self.host_columns, self.memory, self.host_memory = columns, memory, host_memory

    def send(self, writes: Sequence[Write]) -> None:
        on_host: list[Write] = []
        spans = []
        on_device: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for column, view, tensor, filler in writes:
            host = self.host_columns[column.name]
            host_view = host.view(view.size(column.declared.axis))
            if tensor is None or tensor.is_cpu:
                on_host.append((host, host_view, tensor, filler))
                spans.append((host.start, host.start + view.nbytes))
                continue
            # The real rows are on the GPU already, so only their filler is sent.
            _, rest = host.place(host_view, tensor.shape)
            if rest is not None:
                rest.fill_(filler)
                spans.append((host.start + int(rest.storage_offset()) * rest.itemsize, host.start + view.nbytes))
            targets, sources = on_device.setdefault(view.dtype, ([], []))
            targets.append(column.place(view, tensor.shape)[0])
            sources.append(tensor)
        _write(on_host)
        for start, end in _joined(spans):
            # Torch hands a pinned block out again only when the copies from it have ended, so no later step can
            # rewrite this one in flight, however far the host runs ahead.
            pinned = torch.empty(end - start, dtype=torch.uint8, device="cpu", pin_memory=True)
            self.memory[start:end].copy_(pinned.copy_(self.host_memory[start:end]), non_blocking=True)
        for targets, sources in on_device.values():  # tensors of one dtype share a launch
            _torch.copy_all(targets, sources)


def _joined(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] <= _MAX_GAP:
            start, _ = joined.pop()
        joined.append((start, end))
    return joined


def _lay_out(inputs: Mapping[str, Staged], config: Config, device: torch.device) -> tuple[dict[str, Column], Tensor]:
    """Columns over one allocation. The largest comes last, where the rows that a step leaves unused need no copy."""
    nbytes = {
        name: math.prod(declared.shape_for(_capacity(declared, config))) * declared.dtype.itemsize
        for name, declared in inputs.items()
    }
    starts, total = {}, 0
    for name in sorted(inputs, key=nbytes.__getitem__):
        starts[name] = total
        total += math.ceil(nbytes[name] / _ALIGNMENT) * _ALIGNMENT
    with _torch.inference_mode(False):
        memory = torch.empty(total, dtype=torch.uint8, device=device)
    columns = {}
    for name, declared in inputs.items():
        part = _torch.part_of(memory, starts[name], nbytes[name], declared.dtype)
        columns[name] = Column(name, declared, _capacity(declared, config), part, starts[name])
    return columns, memory


def _capacity(declared: Staged, config: Config) -> int:
    """The rows of the largest captured step."""
    num_tokens = max(config.sizes[-1], 2)
    if isinstance(declared, PerToken):
        return num_tokens
    return min(num_tokens, max(config.max_num_seqs, 2)) + isinstance(declared, RequestOffsets)

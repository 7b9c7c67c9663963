"""One collective a step, after which all ranks hold matching Plans or all raise."""

import struct
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from cgbackend.dispatch.batch import Batch, Plan
from cgbackend.dispatch.channel import Channel, gather_json
from cgbackend.dispatch.dispatcher import Dispatcher

MAX_PASSES = 16

# A rank's row is a header (its number of passes and their dispatchers' digests) and then one entry per pass.
# Its width is fixed, so that ranks which disagree on anything still meet in the same collective.
_ENTRY = struct.Struct("<qq??I")  # a Shape, then full_ready
_HEADER_WIDTH = 1 + 8 * MAX_PASSES
_WIDTH = _HEADER_WIDTH + _ENTRY.size * MAX_PASSES
_FAILED = 255  # in place of the number of passes

_CHANNELS: "weakref.WeakKeyDictionary[dist.ProcessGroup, Channel]" = weakref.WeakKeyDictionary()


def agree(passes: Iterable[tuple[Dispatcher, Batch]], group: "dist.ProcessGroup | None" = None) -> list[Plan]:
    """This rank's Plan for each pass of a step. Every rank of the CPU group calls it once a step, even when idle.

    A bad Batch on any rank, or a difference in settings or in the number of passes, raises ValueError on all
    ranks and leaves the group usable. A rank that is gone or silent raises RuntimeError on the others.
    """
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                'agree needs a process group: call torch.distributed.init_process_group("gloo") first, '
                "or use Dispatcher.dispatch in a single process"
            )
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group must be a process group that this rank belongs to; got {group!r}")

    failure = None
    try:
        passes = list(passes)
        header, entries = _encode(passes)
    except Exception as error:  # raised below, once the other ranks know
        failure, header, entries = error, bytes([_FAILED]), b""

    # Taken out while in use: after a timeout or an interrupt, gloo may still write to its buffers.
    channel = _CHANNELS.pop(group, None) or Channel(group, _WIDTH)
    rows = bytes(channel.exchange(group, (header.ljust(_HEADER_WIDTH) + entries).ljust(_WIDTH)))
    _CHANNELS[group] = channel

    starts = range(0, len(rows), _WIDTH)
    if failure is not None or not all(rows.startswith(header, start) for start in starts):
        report = [d.settings for d, _ in passes] if failure is None else f"{type(failure).__name__}: {failure}"
        raise ValueError(_describe(gather_json(group, report))) from failure

    plans, offset = [], _HEADER_WIDTH
    for dispatcher, batch in passes:
        shapes, captures = [], set()
        for start in starts:
            entry = _ENTRY.unpack_from(rows, start + offset)
            shapes.append(entry[:4])
            captures.add(entry[4])
        plans.append(dispatcher.rank_plan(batch, shapes, len(captures) == 1 and 0 not in captures))
        offset += _ENTRY.size
    return plans


def abandon(error: Exception, group: "dist.ProcessGroup") -> None:
    """Take this rank's turn in `agree` only to make all ranks raise, so that none waits for it."""

    def passes() -> Iterator[tuple[Dispatcher, Batch]]:
        yield from ()
        raise error

    agree(passes(), group)


def _encode(passes: Sequence[tuple[Dispatcher, Batch]]) -> tuple[bytes, bytes]:
    if len(passes) > MAX_PASSES:
        raise ValueError(f"agree takes at most {MAX_PASSES} passes a step; got {len(passes)}")
    header, entries = bytes([len(passes)]), b""
    for entry in passes:
        match entry:
            case (Dispatcher() as dispatcher, Batch() as batch):
                shape = dispatcher.shape(batch)
                header += dispatcher.digest
                entries += _ENTRY.pack(*shape, dispatcher.full_ready(batch.variant))
            case _:
                raise ValueError(f"passes must be a list of (Dispatcher, Batch) pairs; it holds {entry!r}")
    return header, entries


def _describe(reports: list[Any]) -> str:
    """Say what went wrong, from each rank's error message or its settings for each pass."""
    failures = [f"rank {rank} raised {report}" for rank, report in enumerate(reports) if isinstance(report, str)]
    if failures:
        return "ranks cannot agree on this step: " + "; ".join(failures)
    if len({len(report) for report in reports}) > 1:
        return "ranks differ in the number of passes: " + _by_rank([len(report) for report in reports])
    differences = []
    for index, settings in enumerate(zip(*reports, strict=True)):
        for name in sorted(set().union(*settings)):
            values = [of_rank.get(name) for of_rank in settings]
            if any(value != values[0] for value in values):
                differences.append(f"pass {index} has {name} {_by_rank(values)}")
    return "ranks must share their settings, but " + "; ".join(differences)


def _by_rank(values: list[Any]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(repr(value), []).append(rank)
    return " and ".join(f"{value} on rank {', '.join(map(str, holders))}" for value, holders in ranks.items())

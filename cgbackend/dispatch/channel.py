"""Give every rank every rank's bytes, over a CPU process group."""

import json
import struct
from typing import Any

import torch
import torch.distributed as dist

from cgbackend.scope import exiting


class Channel:
    """Buffers for exchanging rows of one width. It holds no reference to its group."""

    def __init__(self, group: "dist.ProcessGroup", width: int) -> None:
        backends = dist.get_backend_config(group)
        if "cpu:" not in backends:
            raise ValueError(
                f"agree needs a CPU process group, and this one has only {backends}; "
                'pass group=torch.distributed.new_group(backend="gloo")'
            )
        exiting.leave_time_for_gloo()
        self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        self._sent, self._received = bytearray(width * self.world_size), bytearray(width * self.world_size)
        self._sent_view = memoryview(self._sent)  # refuses a row of the wrong width
        with torch.inference_mode(False):  # later steps may run outside it
            self._input = torch.frombuffer(self._sent, dtype=torch.uint8)
            self._output = torch.frombuffer(self._received, dtype=torch.uint8)

    def exchange(self, group: "dist.ProcessGroup", row: bytes) -> bytearray:
        """All ranks' rows, in rank order and valid until the next call. One collective."""
        self._sent_view[:] = row * self.world_size
        try:
            # An all-gather, sent as an all-to-all: gloo does that in one hop, and its all-gather round a ring.
            dist.all_to_all_single(self._output, self._input, group=group)
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank} could not agree with the others: one of the {self.world_size} ranks is gone, or "
                "did not call agree within the group's timeout. Every rank must call it on every step, an idle "
                f"one with Batch(0, 0). The process group said: {error}"
            ) from error
        return self._received


def gather_json(group: "dist.ProcessGroup", value: Any) -> list[Any]:
    """Every rank's value, in two collectives. Unlike `all_gather_object`, this needs no numpy."""
    text = json.dumps(value).encode()
    lengths = Channel(group, 8).exchange(group, struct.pack("<q", len(text)))
    width = max(length for (length,) in struct.iter_unpack("<q", lengths))
    rows = Channel(group, width).exchange(group, text.ljust(width))
    return [json.loads(rows[start : start + width]) for start in range(0, len(rows), width)]

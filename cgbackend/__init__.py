"""A torch.compile backend that replays decoders as PIECEWISE and FULL CUDA graphs."""

from cgbackend import _torch
from cgbackend.backend import backend as _backend
from cgbackend.config import Config
from cgbackend.context import forward_context
from cgbackend.dispatch import Batch, Dispatcher, Plan, agree
from cgbackend.kernels.merge import merge_attention, merge_embeddings
from cgbackend.kernels.paged import paged_attention, write_kv
from cgbackend.kernels.shards import local_lengths, local_slots
from cgbackend.modes import AttentionSupport, CUDAGraphMode
from cgbackend.picture import draw
from cgbackend.report import explain
from cgbackend.runner.inputs import Live, PerRequest, PerToken, RequestOffsets
from cgbackend.runner.runner import Runner
from cgbackend.scope import warming_up
from cgbackend.split import split_op
from cgbackend.statistics import release, reset, stats, suggest_sizes
from cgbackend.strict import StrictError

__all__ = [
    "AttentionSupport",
    "Batch",
    "CUDAGraphMode",
    "Config",
    "Dispatcher",
    "Live",
    "PerRequest",
    "PerToken",
    "Plan",
    "RequestOffsets",
    "Runner",
    "StrictError",
    "agree",
    "draw",
    "explain",
    "forward_context",
    "local_lengths",
    "local_slots",
    "merge_attention",
    "merge_embeddings",
    "paged_attention",
    "release",
    "reset",
    "split_op",
    "stats",
    "suggest_sizes",
    "warming_up",
    "write_kv",
]

_torch.register_backend(_backend)

"""A torch.compile backend that replays decoders as PIECEWISE and FULL CUDA graphs."""

from cgbackend import _torch
from cgbackend.backend import backend as _backend
from cgbackend.config import Config
from cgbackend.dispatch import Batch, Dispatcher, Plan, agree
from cgbackend.modes import AttentionSupport, CUDAGraphMode
from cgbackend.runtime.statistics import reset, stats, suggest_sizes

__all__ = [
    "AttentionSupport",
    "Batch",
    "CUDAGraphMode",
    "Config",
    "Dispatcher",
    "Plan",
    "agree",
    "reset",
    "stats",
    "suggest_sizes",
]

_torch.register_backend(_backend)

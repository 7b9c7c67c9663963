"""Short ways to say a dispatcher, a batch and a plan."""

import warnings

from cgbackend.config import Config
from cgbackend.config.modes import AttentionSupport, CUDAGraphMode
from cgbackend.dispatch import Batch, Dispatcher

MODES = list(CUDAGraphMode.__members__)
SIZES = (1, 2, 4, 8, 16, 32)


def make(mode=None, support="ALWAYS", k=0, sizes=SIZES, dcp_capturable=False, **options):
    config = Config(cudagraph_mode=mode, num_speculative_tokens=k, cudagraph_capture_sizes=sizes, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cudagraph_mode .* runs as")
        return Dispatcher(config, AttentionSupport[support], dcp_capturable)


def decode(num_reqs, query_len=1, **fields):
    return Batch(num_reqs * query_len, num_reqs, uniform_decode=True, **fields)


def brief(plan):
    return plan.mode.name, plan.num_tokens, plan.num_reqs


KINDS = {
    "idle": Batch(0, 0),
    "decode": decode(3),
    "prefill": Batch(9, 2),
    "multimodal": decode(5, live_multimodal=True),
    "oversize": Batch(33, 1),
}

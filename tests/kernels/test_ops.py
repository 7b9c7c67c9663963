"""The ops as PyTorch sees them: registration, capture and errors."""

import pytest
import torch

from cgbackend.kernels import decode, merge, paged
from cgbackend.ops.registry import OPS
from tests.kernels.reference import Step, assert_near, normal

NAMES = ["write_kv", "paged_attention", "merge_attention", "merge_embeddings", "mask_extent", "decode_attention"]
NAMES += ["extent_if_used", "fastest_attention"]


def sample(name, device):
    """Valid arguments by name. They hold no NaN, which opcheck would report as a mismatch."""
    cache, mask = normal(3, 4, 2, 16), normal(2, 1, 1, 9) > 0
    options = dict.fromkeys(["local_lens", "scale", "window"]) | {"dcp_rank": 0, "dcp_size": 1, "interleave": 1}
    arguments = {
        "write_kv": {
            "k": normal(3, 2, 16, seed=1),
            "v": normal(3, 2, 16, seed=2),
            "k_cache": cache,
            "v_cache": -cache,
            "slots": torch.tensor([5, -1, 0]),
        },
        "paged_attention": {
            "q": normal(5, 4, 16, seed=1),
            "k_cache": cache,
            "v_cache": -cache,
            "block_table": torch.tensor([[2, 0], [1, 0]]),
            "query_start_loc": torch.tensor([0, 3, 4]),
            "seq_lens": torch.tensor([7, 2]),
            "return_lse": False,
            **options,
        },
        "merge_attention": {"outs": normal(2, 3, 4, 16), "lses": normal(2, 3, 4)},
        "merge_embeddings": {"embeds": normal(3, 8), "multimodal": normal(2, 8), "mask": torch.tensor([1, 0, 1]) > 0},
        "mask_extent": {"mask": mask},
        "decode_attention": {
            "q": normal(2, 4, 1, 16),
            "k": normal(2, 2, 9, 16, seed=1),
            "v": normal(2, 2, 9, 8, seed=2),
            "mask": mask,
            "extent": torch.tensor([9], dtype=torch.int32),
            "scale": None,
        },
    }
    arguments |= {"extent_if_used": arguments["mask_extent"], "fastest_attention": arguments["decode_attention"]}
    return moved(arguments[name], device)


def moved(arguments, device):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}


def op(name):
    return getattr(torch.ops.cgbackend, name).default


def test_every_op_is_listed_here():
    modules = {module.__name__ for module in (decode, merge, paged)}
    ours = {name: info for name, info in OPS.items() if getattr(info.plain, "__module__", None) in modules}
    assert set(ours) == {f"cgbackend::{name}" for name in NAMES}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *[(name, {}) for name in NAMES],
        ("paged_attention", {"return_lse": True, "window": 3, "scale": 0.5, "dcp_rank": 1, "dcp_size": 2}),
    ],
)
def test_opcheck(device, name, changes):
    arguments = sample(name, device) | changes
    torch.library.opcheck(op(name), tuple(arguments[argument.name] for argument in op(name)._schema.arguments))


BAD_ARGUMENTS = [
    ("write_kv", {"k": normal(3, 2, 8)}, ValueError, r"k must have shape \[num_tokens, 2, 16\], got \[3, 2, 8\]"),
    ("write_kv", {"v": normal(3, 2, 16).half()}, TypeError, "v must be torch.float32, got torch.float16"),
    ("write_kv", {"v_cache": normal(2, 4, 2, 16)}, ValueError, "v_cache must have shape"),
    ("write_kv", {"slots": torch.tensor([0, 1])}, ValueError, "slots must have shape"),
    ("write_kv", {"slots": torch.zeros(3)}, TypeError, "slots must be torch.int32 or torch.int64"),
    ("paged_attention", {"q": normal(1, 5, 4, 16)}, ValueError, "q must have shape"),
    ("paged_attention", {"q": normal(5, 3, 16)}, ValueError, "3 heads, which is not a multiple of the 2"),
    ("paged_attention", {"q": normal(5, 4, 16).half()}, TypeError, "k_cache must be torch.float16"),
    ("paged_attention", {"block_table": torch.tensor([[0]])}, ValueError, "block_table must have shape"),
    ("paged_attention", {"query_start_loc": torch.tensor([0, 3])}, ValueError, "query_start_loc must have shape"),
    ("paged_attention", {"local_lens": torch.tensor([1])}, ValueError, "local_lens must have shape"),
    ("paged_attention", {"window": 0}, ValueError, "window must be at least 1"),
    ("paged_attention", {"dcp_rank": 1}, ValueError, "DCP rank"),
    ("merge_attention", {"lses": normal(2, 4, 3)}, ValueError, "lses must have shape"),
    ("merge_embeddings", {"multimodal": normal(2, 9)}, ValueError, "multimodal must have shape"),
    ("merge_embeddings", {"mask": torch.tensor([1, 0, 1])}, TypeError, "mask must be torch.bool"),
    ("mask_extent", {"mask": normal(2, 1, 2, 9) > 0}, ValueError, "mask must have shape"),
    ("decode_attention", {"q": normal(2, 4, 2, 16)}, ValueError, "q must have shape"),
    ("decode_attention", {"q": normal(2, 3, 1, 16)}, ValueError, "not a multiple"),
    ("decode_attention", {"v": normal(2, 2, 8, 8)}, ValueError, "v must have shape"),
    ("decode_attention", {"mask": normal(2, 1, 1, 9)}, TypeError, "mask must be torch.bool"),
    ("decode_attention", {"mask": normal(2, 1, 1, 12) > 0}, ValueError, "mask must have shape"),
]


@pytest.mark.parametrize(("name", "changes", "error", "message"), BAD_ARGUMENTS)
def test_bad_arguments_fail_when_run_and_when_traced(device, name, changes, error, message):
    for where in (device, "meta"):
        with pytest.raises(error, match=message):
            op(name)(**moved(sample(name, "cpu") | changes, where))


def test_mixed_devices():
    with pytest.raises(ValueError, match="seq_lens must be on meta with the other arguments, got cpu"):
        op("paged_attention")(**sample("paged_attention", "meta") | {"seq_lens": torch.tensor([7, 2])})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query_start_loc": [1, 3, 4]}, ValueError, "query_start_loc must rise from 0"),
        ({"query_start_loc": [0, 3, 2]}, ValueError, "query_start_loc must rise from 0"),
        ({"query_start_loc": [0, 3, 6]}, ValueError, "at most the 5 rows of q"),
        (
            {"block_table": [[2, 3], [1, 0]]},
            (IndexError, RuntimeError),
            r"block_table names block 3 of a cache that has 3",
        ),
        (
            {"block_table": [[2, -1], [1, 0]]},
            (IndexError, RuntimeError),
            r"block_table names block -1 of a cache that has 3",
        ),
    ],
)
def test_the_cpu_checks_index_values(changes, error, message):
    changes = {name: torch.tensor(values) for name, values in changes.items()}
    with pytest.raises(error, match=message):
        op("paged_attention")(**sample("paged_attention", "cpu") | changes)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_serves_other_lengths():
    steps = [
        Step(requests, dtype=torch.float16) for requests in ([(1, 900), (1, 7)], [(1, 2), (1, 0)], [(2, 600), (0, 0)])
    ]
    buffers = steps[0].arguments("cuda")
    paged.paged_attention(**buffers)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = paged.paged_attention(**buffers)
    for step in steps:
        for name, tensor in step.arguments("cuda").items():
            buffers[name][tuple(map(slice, tensor.shape))] = tensor
        graph.replay()
        assert_near(out, step.expected()[0], step.dtype)

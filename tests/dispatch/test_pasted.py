"""vLLM's `--compilation-config`, as people paste it."""

import json

import pytest
import torch

import cgbackend
from cgbackend import Config, PerToken, Runner
from cgbackend.integrations.transformers.enabling import enable, enabled_for
from tests.helpers import tiny_model

OPTIONS = {"mode": 3, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4, 8]}
TEXT = json.dumps(OPTIONS)
EXPECTED = Config(cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[1, 2, 4, 8])


@pytest.mark.parametrize(
    "pasted",
    [
        OPTIONS,
        TEXT,
        repr(OPTIONS),
        f"'{TEXT}'",
        json.dumps(TEXT),
        f"--compilation-config '{TEXT}'",
        f"  --compilation_config='{TEXT}' \\\n",
        "\ufeff" + json.dumps(OPTIONS, indent=2).replace("\n", "\r\n"),
        {"compilation_config": OPTIONS},
        {"compilation-config": TEXT},
    ],
)
def test_each_spelling(pasted):
    assert Config.from_options(pasted) == EXPECTED


@pytest.mark.parametrize(
    ("pasted", "ours"),
    [
        ({"mode": 0}, {"compiler": "eager"}),
        ({"mode": "VLLM_COMPILE", "backend": ""}, {}),
        ({"level": 3, "use_inductor": False}, {"compiler": "eager"}),
        ({"backend": "eager"}, {"compiler": "eager"}),
        ({"use_cudagraph": False}, {"cudagraph_mode": "NONE"}),
        ({"full_cuda_graph": True}, {"cudagraph_mode": "FULL"}),
        ({"full_cuda_graph": True, "cudagraph_mode": "piecewise"}, {"cudagraph_mode": "PIECEWISE"}),
        ({"cache_dir": "", "splitting_ops": None, "max_cudagraph_capture_size": None}, {}),
    ],
)
def test_keys_that_have_a_counterpart(pasted, ours):
    assert Config.from_options(json.dumps(pasted)) == Config(**ours)


def test_the_other_keys_are_named():
    pasted = OPTIONS | {"custom_ops": ["all"], "pass_config": {}, "splitting_ops": ["vllm::unified_attention"]}
    with pytest.warns(UserWarning, match="custom_ops, pass_config, vllm::unified_attention in splitting_ops"):
        assert Config.from_options(pasted) == EXPECTED


@pytest.mark.parametrize(
    ("pasted", "message"),
    [
        ('{"cudagraph_mode": FULL}', "not valid JSON.*column 20"),
        ('{"cudagraph_mod": "FULL"}', "did you mean cudagraph_mode"),
        ('{"backend": "openxla"}', "openxla"),
        ("[1, 2]", "JSON or a mapping"),
    ],
)
def test_mistakes(pasted, message):
    with pytest.raises(ValueError, match=message):
        Config.from_options(pasted)


def test_each_way_in_takes_it():
    assert enabled_for(enable(tiny_model(layers=1), TEXT)).config == EXPECTED
    assert enabled_for(enable(tiny_model(layers=1), compilation_config=OPTIONS)).config == EXPECTED
    assert Runner(torch.nn.Linear(4, 4), TEXT, {"input": PerToken(torch.float32, 4)}).dispatcher.config == EXPECTED
    cgbackend.reset()
    pasted = '{"mode": 0, "cudagraph_capture_sizes": [4]}'
    fast = torch.compile(torch.nn.Linear(4, 4), backend="cgbackend", options=pasted, dynamic=True)
    with torch.no_grad():
        for length in (3, 3, 5):
            fast(torch.randn(length, 4))
    assert cgbackend.stats().reasons == {"warm-up": 1, "more tokens than the largest size": 1}

import dataclasses
import enum
import pickle

import pytest
import torch

from cgbackend.config import Config
from cgbackend.config.modes import CUDAGraphMode

OPTIONS = [field.name for field in dataclasses.fields(Config)]
EngineMode = enum.Enum("EngineMode", {"FULL_DECODE_ONLY": (2, 0)})


def message_of(**options):
    with pytest.raises(ValueError) as error:
        Config.from_options(options)
    return str(error.value)


def test_defaults():
    config = Config()
    assert config == Config.from_options(None) == Config.from_options({})
    assert (config.cudagraph_mode, config.max_num_seqs, config.num_speculative_tokens) == (None, 256, 0)
    assert (config.decode_context_parallel_size, config.capture_collectives) == (1, False)
    assert (config.compiler, config.rewrites, config.verify, config.splitting_ops) == ("inductor", True, False, ())


@pytest.mark.parametrize(
    "spelling",
    [
        CUDAGraphMode.FULL_DECODE_ONLY,
        EngineMode.FULL_DECODE_ONLY,
        "FULL_DECODE_ONLY",
        "full_decode_only",
        "full-decode-only",
        " Full decode only\n",
        "CUDAGraphMode.FULL_DECODE_ONLY",
    ],
)
def test_mode_spellings(spelling):
    assert Config(cudagraph_mode=spelling).cudagraph_mode is CUDAGraphMode.FULL_DECODE_ONLY


def test_the_word_none_is_a_mode_and_not_the_default():
    assert Config(cudagraph_mode="none").cudagraph_mode is CUDAGraphMode.NONE


@pytest.mark.parametrize(
    "spelling",
    [
        [8, 2, 4, 2],
        {2, 4, 8},
        "2,4,8",
        "[2, 4, 8]",
        "8 4 2",
        "{2, 4, 8}",
        "['2', '4', '8']",
        ["2", 4.0, 8],
        torch.tensor([2, 4, 8]),
    ],
    ids=repr,
)
def test_size_spellings(spelling):
    assert Config(cudagraph_capture_sizes=spelling).sizes == (2, 4, 8)


def test_sizes_from_a_range_a_generator_or_one_number():
    assert Config(cudagraph_capture_sizes=range(1, 4)).sizes == (1, 2, 3)
    assert Config(cudagraph_capture_sizes=(2**i for i in range(3))).sizes == (1, 2, 4)
    assert Config(cudagraph_capture_sizes=8).sizes == Config(cudagraph_capture_sizes="8").sizes == (8,)


@pytest.mark.parametrize(
    "spelling",
    [
        ["aten::mm"],
        "aten::mm",
        "aten.mm",
        "torch.ops.aten.mm.default",
        '["aten::mm"]',
        ("aten::mm", "aten.mm"),
        torch.ops.aten.mm,
        [torch.ops.aten.mm.default],
    ],
    ids=repr,
)
def test_op_spellings(spelling):
    assert Config(splitting_ops=spelling).splitting_ops == ("aten::mm",)


def test_a_custom_op_is_named_by_its_definition():
    @torch.library.custom_op("config_test::attend", mutates_args=())
    def attend(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    assert Config(splitting_ops=[attend]).splitting_ops == ("config_test::attend",)


def test_options_as_a_command_line_gives_them():
    typed = {"Max-Num-Seqs": "8", "verify": "true", "rewrites": "0", "capture collectives": 1, "compiler": "Eager"}
    expected = Config(max_num_seqs=8, verify=True, rewrites=False, capture_collectives=True, compiler="eager")
    assert repr(Config.from_options(typed)) == repr(expected)


def test_unknown_option_names_itself_the_nearest_and_all_choices():
    message = message_of(cuda_graph_mode="FULL")
    assert "'cuda_graph_mode' (did you mean cudagraph_mode?)" in message
    assert message.endswith(", ".join(OPTIONS))


@pytest.mark.parametrize("value", ["piecwise", "reduce-overhead", "", True, 2])
def test_unknown_mode_names_itself_and_all_choices(value):
    message = message_of(cudagraph_mode=value)
    assert f"cudagraph_mode {value!r}" in message
    assert message.endswith("NONE, PIECEWISE, FULL, FULL_DECODE_ONLY, FULL_AND_PIECEWISE")


@pytest.mark.parametrize("size", [0, -8, 2.5, "big", True, float("inf"), float("nan"), 65537])
def test_impossible_size_names_itself_and_the_range(size):
    tail = f"must be a whole number from 1 to 65536; got {size!r}"
    assert f"cudagraph_capture_sizes {tail}" in message_of(cudagraph_capture_sizes=[4, size])
    assert f"max_cudagraph_capture_size {tail}" in message_of(max_cudagraph_capture_size=size)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("cudagraph_capture_sizes", [], 'cudagraph_mode="NONE"'),
        ("cudagraph_capture_sizes", range(1, 10**12), "at most 8192"),
        ("max_num_seqs", 0, "from 1 to"),
        ("max_graphs", None, "got None"),
        ("num_speculative_tokens", -1, "from 0 to"),
        ("decode_context_parallel_size", 0, "from 1 to"),
        ("compiler", "triton", "choose from inductor, eager"),
        ("verify", "maybe", "True or False; got 'maybe'"),
        ("splitting_ops", ["attention"], "namespace::op"),
        ("splitting_ops", torch.nn.functional.softmax, "namespace::op"),
    ],
)
def test_bad_value_names_its_option_and_the_fix(name, value, words):
    message = message_of(**{name: value})
    assert name in message and words in message


def test_options_must_be_a_mapping_without_repeats():
    assert "verify is given twice" in message_of(verify=True, VERIFY=False)
    with pytest.raises(ValueError, match=r"mapping with keys from cudagraph_mode.*got 'FULL'"):
        Config.from_options("FULL")


def test_a_config_survives_copying_and_is_a_key():
    config = Config(cudagraph_mode="full", cudagraph_capture_sizes=[4, 2], splitting_ops=["a.b"])
    copies = [pickle.loads(pickle.dumps(config)), Config.from_options(dataclasses.asdict(config))]
    assert {config, *copies} == {config}
    assert config.sizes == (2, 4)
    assert dataclasses.replace(config, cudagraph_capture_sizes=[3]).sizes == (3,)

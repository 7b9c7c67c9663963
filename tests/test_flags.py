"""Every flag of the public API is read as Config reads its own."""

import numpy as np
import pytest
import torch
from torch import nn

import cgbackend
from cgbackend import Batch, Config, Dispatcher, PerToken, Runner, split_op
from cgbackend.ops import registry


def declared(name):
    def read(value):
        op = split_op(lambda x: x, **{name: value})
        return getattr(registry.SPLIT_OPS[cgbackend.ops.split.split_op_key(op)].info, name)

    return read


def runner(model=None, **keywords):
    config = Config(compiler="eager", cudagraph_mode="FULL", cudagraph_capture_sizes=[2])
    return Runner(model or (lambda x: x * 2), config, {"x": PerToken(torch.float32)}, **keywords)


def copies_outputs(value):
    doubles = runner(copy_outputs=value)
    kept = [doubles.run(Batch(2, 1), x=torch.full((2,), float(n))) for n in range(4)]
    return kept[2].tolist() == [4, 4]


def skips_guards(value):
    class Model(nn.Module):
        negate = False

        def forward(self, x):
            return -x if self.negate else x * 2

    model = Model()
    stepper = runner(model, skip_guards=value)
    for _ in range(4):
        stepper.run(Batch(2, 1), x=torch.ones(2))
    model.negate = True
    return stepper.run(Batch(2, 1), x=torch.ones(2)).tolist() == [2, 2]


def returns_lse(value):
    cache, table = torch.ones(1, 16, 1, 16), torch.zeros(1, 1, dtype=torch.int32)
    offsets, lens = torch.tensor([0, 1], dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    result = cgbackend.paged_attention(torch.ones(1, 1, 16), cache, cache, table, offsets, lens, return_lse=value)
    return isinstance(result, tuple)


def gives_hidden_states(value):
    transformers = pytest.importorskip("transformers")
    from cgbackend.integrations.paged import PagedModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).eval()
    return PagedModel(model, 4, hidden_states=value).hidden_states


def batch(name):
    def read(value):
        made = Batch(2, 2, **{name: value})
        made.check(2)
        return getattr(made, name)

    return read


FLAGS = {
    "filler_safe": declared("filler_safe"),
    "collective": declared("collective"),
    "copy_outputs": copies_outputs,
    "skip_guards": skips_guards,
    "optional": lambda value: PerToken(optional=value).optional,
    "uniform_decode": batch("uniform_decode"),
    "live_multimodal": batch("live_multimodal"),
    "dcp_capturable": lambda value: Dispatcher(Config(), dcp_capturable=value).dcp_capturable,
    "hidden_states": gives_hidden_states,
    "return_lse": returns_lse,
}


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_means_what_it_says(name):
    off, on = ["false", " No", None, 0, np.False_, torch.tensor(False)], ["true", 1, np.True_, torch.tensor(True)]
    assert [FLAGS[name](value) for value in off + on] == [False] * len(off) + [True] * len(on)
    with pytest.raises((TypeError, ValueError), match=name):
        FLAGS[name]("maybe")


@pytest.mark.parametrize(("value", "shown"), [("false", False), ("true", True)])
def test_progress_as_text(value, shown, capsys):
    runner().capture(progress=value)
    assert ("cgbackend: captured" in capsys.readouterr().err) == shown

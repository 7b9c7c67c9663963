"""The examples start under torchrun, and print what a single eager process computes."""

import pytest
import torch

from examples import expert_parallel
from tests.helpers import tiny_model
from tests.ranks import torchrun

pytestmark = pytest.mark.slow  # each starts three interpreters


def run_example(module, *args):
    return torchrun("-m", module, "--compiler=eager", *args)


def test_expert_parallel():
    output = run_example("examples.expert_parallel", "--capture-collectives")
    for rank in range(2):
        model = expert_parallel.Decoder()
        texts = expert_parallel.generate(
            lambda batch, model=model, **tensors: model(**tensors) if tensors else None,
            *expert_parallel.requests_of(rank),
        )
        assert f"rank {rank}: steps {{'FULL': 15, 'PIECEWISE': 3, 'NONE': 0}}, tokens {texts}" in output


def test_context_parallel(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    numbers = Tokenizer(models.WordLevel({str(token): token for token in range(256)}, unk_token="0"))
    numbers.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=numbers).save_pretrained(tmp_path)
    model = tiny_model()
    model.save_pretrained(tmp_path)

    output = run_example("examples.context_parallel", f"--model={tmp_path}", "--max-new-tokens=6", "5 6 7")
    tokens = model.generate(torch.tensor([[5, 6, 7]]), do_sample=False, max_new_tokens=6)[0, 3:].tolist()
    assert f"'5 6 7' -> '{' '.join(map(str, tokens))}'" in output
    assert "steps: {'FULL': 0, 'PIECEWISE': 6, 'NONE': 0}" in output

"""Tiny seeded models, and ways to see which mode ran."""

import contextlib
from collections import Counter

import torch

import cgbackend
from cgbackend import background
from cgbackend.session import PROCESS
from cgbackend.traces import calls

SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny_model(family="llama", layers=2, seed=0, device="cpu", **changes):
    """A transformers decoder with weights large enough that a wrong key or position changes its tokens."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.2}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | heads | tokens | changes))
    return model.to(device).eval()


def save_tiny_model(folder, **changes):
    """With a tokenizer whose words are `[w0]` to `[w255]`. Returns the folder as text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"[w{number}]": number for number in range(256)}, unk_token="[w0]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=["input_ids", "attention_mask"])
    tokenizer.save_pretrained(folder)
    tiny_model(**changes).save_pretrained(folder)
    return str(folder)


def compiled(fn, dynamic=None, **options):
    """`fn` on our backend, without code generation unless asked."""
    return torch.compile(fn, backend="cgbackend", dynamic=dynamic, options={"compiler": "eager"} | options)


def prepare_at_once(patch):
    """Most tests are of the final code, and would end before it arrives. So their first call traces and compiles."""
    patch.setattr(background, "must_wait", lambda: True)
    patch.setattr(calls, "defers_prompts", lambda: False)


def executors():
    """Those that have run since the last reset, oldest first."""
    return list(PROCESS.counted(None).executors)


def details():
    """The particulars of each reason."""
    return PROCESS.counted(None).details


@contextlib.contextmanager
def counting():
    """Yields a Counter that, after the block, holds its steps by mode. Modes that never ran are left out."""
    before, steps = cgbackend.stats().steps, Counter()
    yield steps
    steps.update(Counter(cgbackend.stats().steps) - Counter(before))


def loaded_twins(folder, loading, compiler="eager", **changes):
    """A tiny model that `from_pretrained` has loaded twice with these arguments. The first is enabled."""
    from transformers import AutoModelForCausalLM

    tiny_model(**changes).save_pretrained(folder)
    model, plain = (AutoModelForCausalLM.from_pretrained(folder, **{"use_kernels": False} | loading) for _ in range(2))
    return cgbackend.enable(model, compiler=compiler), plain

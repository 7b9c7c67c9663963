"""ONNX Runtime GenAI on the same weights, through its own model builder. On the CPU it has no 16-bit form."""

import json
import os
import subprocess
import sys

import torch
from transformers import AutoTokenizer

from tests.helpers import SMOL

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime_genai as genai

_FASTEST = ("prune_lm_head=true", "block_size=32", "accuracy_level=4")
"""Only the last token's logits; and for quantised weights, groups of 32 with activations in int8."""


def _export(model, folder, precision):
    source, built = folder / "source", folder / precision
    if not source.exists():
        model.save_pretrained(source)
        AutoTokenizer.from_pretrained(SMOL).save_pretrained(source)  # the builder wants one, and nothing uses it
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-o", built, "-c", folder]
    command += ["-p", precision, "-e", "cpu", "--extra_options", "hf_token=false", *_FASTEST]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    path = built / "genai_config.json"
    config = json.loads(path.read_bytes())
    config["model"]["decoder"]["session_options"]["intra_op_num_threads"] = torch.get_num_threads()
    config["model"] |= dict.fromkeys(("eos_token_id", "pad_token_id"), 1)
    path.write_text(json.dumps(config))
    return built


def by_onnx_runtime(model, folder, precision):
    loaded = genai.Model(str(_export(model, folder, precision)))

    def generate(prompts, new_tokens, sampling):
        length, options = prompts.shape[1] + new_tokens, genai.GeneratorParams(loaded)
        search = {"do_sample": bool(sampling), "top_k": 1} | sampling
        options.set_search_options(batch_size=len(prompts), min_length=length, max_length=length, **search)
        generator = genai.Generator(loaded, options)
        generator.append_tokens(prompts.int().numpy())
        for _ in range(new_tokens):
            generator.generate_next_token()
        return torch.stack(
            [torch.tensor(generator.get_sequence(row)[-new_tokens:]) for row in range(len(prompts))]
        ).long()

    return generate

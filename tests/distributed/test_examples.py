"""The examples start under torchrun, and print what a single eager process computes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import expert_parallel
from tests.helpers import tiny_model

pytestmark = pytest.mark.slow  # each starts three interpreters


def torchrun(module, *args):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "-m", module]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "--compiler=eager", *args]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], env=env, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            output, _ = process.communicate(timeout=300)
        finally:
            process.terminate()  # not kill: torchrun must get to stop its workers
    assert process.returncode == 0
    return output


def test_expert_parallel():
    output = torchrun("examples.expert_parallel", "--capture-collectives")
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

    output = torchrun("examples.context_parallel", f"--model={tmp_path}", "--max-new-tokens=6", "5 6 7")
    tokens = model.generate(torch.tensor([[5, 6, 7]]), do_sample=False, max_new_tokens=6)[0, 3:].tolist()
    assert f"'5 6 7' -> '{' '.join(map(str, tokens))}'" in output
    assert "steps: {'FULL': 0, 'PIECEWISE': 6, 'NONE': 0}" in output

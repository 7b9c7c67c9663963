"""The first part of the GPU check: are the tokens right, is decode FULL, and how fast is a whole generate()?"""

import sys

import torch

from bench.harness import CUDA
from bench.report import measured, row
from bench.workloads import qwen_shaped, thin, tokens
from cgbackend.integrations.transformers import comparison
from tests import simgpu

TARGETS = {comparison.SPEED: ">= 1.2", comparison.FIRST_CALL: "<= 0.25"}


def main():
    """Without a real GPU it runs a tiny model, and reports no time."""
    is_real = CUDA and not simgpu.active()
    model = qwen_shaped() if is_real else thin(layers=2, device="cuda" if CUDA else "cpu")
    new_tokens, rounds = (64, 5) if is_real else (6, 1)
    has_failed = False
    with torch.no_grad():
        for label, value in comparison.compare(model, tokens(model, 1, 32), new_tokens, rounds):
            if isinstance(value, bool):
                has_failed |= not value
                print(row(label, comparison.as_text(value), "", "passed" if value else "FAILED"), flush=True)
            elif is_real:
                print(measured(label, value, TARGETS.get(label, "")), flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

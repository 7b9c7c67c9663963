"""Decode context parallelism (DCP): every rank runs the same requests, and keeps its own share of their keys.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m examples.context_parallel
"""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import cgbackend
from cgbackend import Config
from cgbackend.integrations.paged import PagedModel
from examples.continuous_batching import PROMPTS, Engine
from examples.launch import joined
from examples.paging import Request

BLOCK_SIZE, MAX_REQUESTS = 16, 4


def sharded_engine(
    model: Any, requests: Sequence[Request], dcp_group: dist.ProcessGroup, cpu_group: dist.ProcessGroup, **options: Any
) -> Engine:
    """An engine with room for this rank's keys only. `options` are Config fields."""
    size = dcp_group.size()
    config = Config(
        decode_context_parallel_size=size, max_cudagraph_capture_size=16, max_num_seqs=MAX_REQUESTS, **options
    )
    max_len = max(len(request.prompt) + request.max_new_tokens for request in requests)
    num_blocks = MAX_REQUESTS * -(-max_len // (size * BLOCK_SIZE))
    return Engine(PagedModel(model, num_blocks, BLOCK_SIZE, dcp_group=dcp_group), config, max_len, group=cpu_group)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--capture-collectives", action="store_true", help="let decode steps run FULL")
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    args = parser.parse_args()

    with joined() as (device, dcp_group, cpu_group):
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
        requests = [Request(tokenizer.encode(prompt), args.max_new_tokens) for prompt in args.prompts]
        engine = sharded_engine(
            model, requests, dcp_group, cpu_group, capture_collectives=args.capture_collectives, compiler=args.compiler
        )
        engine.runner.capture(progress=dist.get_rank() == 0)
        outputs = engine.generate(requests)
        if dist.get_rank() == 0:
            for prompt, output in zip(args.prompts, outputs, strict=True):
                print(f"{prompt!r} -> {tokenizer.decode(output)!r}")
            print("steps:", cgbackend.stats().steps)


if __name__ == "__main__":
    main()

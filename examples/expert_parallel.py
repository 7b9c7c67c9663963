"""Data-parallel decoding with a mixture of experts that is spread over the ranks.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m examples.expert_parallel

Each rank serves its own requests, but every layer sends each token to the experts of all ranks. So the ranks must
run the same steps at matching sizes, and a rank that has finished must keep serving its experts.
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import cgbackend
from cgbackend import Batch, Config, Live, PerRequest, PerToken, RequestOffsets, Runner
from examples.launch import joined

VOCABULARY, HEADS, HEAD_SIZE, EXPERTS, TOP_K = 128, 2, 64, 8, 2
WIDTH = HEADS * HEAD_SIZE
MAX_REQUESTS, BLOCKS_PER_REQUEST, BLOCK_SIZE = 8, 4, 16
MAX_LENGTH = BLOCKS_PER_REQUEST * BLOCK_SIZE

INPUTS: dict[str, Any] = {
    "input_ids": PerToken(),
    "positions": PerToken(),
    "slots": PerToken(filler=-1),
    "block_table": PerRequest(width=BLOCKS_PER_REQUEST),
    "offsets": RequestOffsets(torch.int64),
    "seq_lens": PerRequest(),
    "image_mask": PerToken(torch.bool, optional=True),
    "image": Live(mask="image_mask"),
}


@cgbackend.split_op(filler_safe=True, collective=True)
class Experts(nn.Module):
    """This rank's share of a layer's experts. Without a group it has them all."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        rank, size = (0, 1) if group is None else (group.rank(), group.size())
        self.group, self.mine = group, slice(rank * EXPERTS // size, (rank + 1) * EXPERTS // size)
        # Every rank draws all the weights, so that a seed gives one model on any number of ranks.
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 32)[self.mine] / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, 32, WIDTH)[self.mine] / 32**0.5)

    def forward(self, x: Tensor, gates: Tensor) -> Tensor:
        if self.group is None:
            return self.mix(x, gates)
        # Only under NONE do the ranks' counts differ.
        rows = max(cgbackend.forward_context().plan.tokens_across_ranks or [len(x)])
        sent = nn.functional.pad(torch.cat([x, gates], dim=1), (0, 0, 0, rows - len(x)))
        received = sent.new_empty(self.group.size() * rows, WIDTH + EXPERTS)
        dist.all_to_all_single(received, sent.repeat(self.group.size(), 1), group=self.group)
        mixed = self.mix(*received.split([WIDTH, EXPERTS], dim=1))
        shares = torch.empty_like(mixed)
        dist.all_to_all_single(shares, mixed, group=self.group)
        return shares.view(-1, rows, WIDTH)[:, : len(x)].sum(0)

    def mix(self, x: Tensor, gates: Tensor) -> Tensor:
        """Each expert sees every token, weighted by its gate, so that no shape depends on the routing."""
        each = nn.functional.silu(x @ self.up) @ self.down  # [experts, tokens, width]
        return (each * gates[:, self.mine].T[..., None]).sum(0)


class Layer(nn.Module):
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = Experts(group)
        cache_shape = (MAX_REQUESTS * BLOCKS_PER_REQUEST, BLOCK_SIZE, HEADS, HEAD_SIZE)
        self.keys, self.values = nn.Buffer(torch.zeros(cache_shape)), nn.Buffer(torch.zeros(cache_shape))

    def forward(self, x: Tensor, slots: Tensor, block_table: Tensor, offsets: Tensor, seq_lens: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).view(-1, 3, HEADS, HEAD_SIZE).unbind(1)
        cgbackend.write_kv(k, v, self.keys, self.values, slots)
        x = x + cgbackend.paged_attention(q, self.keys, self.values, block_table, offsets, seq_lens).flatten(1)
        normed = self.norm(x)
        scores = self.router(normed)
        best, chosen = scores.topk(TOP_K)
        return x + self.experts(normed, torch.zeros_like(scores).scatter(1, chosen, best.softmax(1)))


class Decoder(nn.Module):
    """Has seeded weights, and gives the logits of each request's last token."""

    def __init__(self, group: dist.ProcessGroup | None = None, layers: int = 2, seed: int = 0) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.embed, self.embed_position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(MAX_LENGTH, WIDTH)
            self.layers = nn.ModuleList(Layer(group) for _ in range(layers))
            self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        slots: Tensor,
        block_table: Tensor,
        offsets: Tensor,
        seq_lens: Tensor,
        image_mask: Tensor | None = None,
        image: Tensor | None = None,
    ) -> Tensor:
        x = self.embed(input_ids)
        if image is not None:
            x = cgbackend.merge_embeddings(x, image, image_mask)
        x = x + self.embed_position(positions)
        for layer in self.layers:
            x = layer(x, slots, block_table, offsets, seq_lens)
        return self.head(x[offsets[1:] - 1])


def step_tensors(chunks: Sequence[tuple[int, int, Sequence[int]]]) -> dict[str, Tensor]:
    """Each chunk is a request's number, how many of its tokens are cached, and its new tokens."""
    places = [(request, start + i) for request, start, tokens in chunks for i in range(len(tokens))]
    blocks = torch.arange(MAX_REQUESTS * BLOCKS_PER_REQUEST).view(MAX_REQUESTS, -1)
    return {
        "input_ids": torch.tensor([token for _, _, tokens in chunks for token in tokens]),
        "positions": torch.tensor([position for _, position in places]),
        "slots": torch.tensor([request * MAX_LENGTH + position for request, position in places]),
        "block_table": blocks[[request for request, _, _ in chunks]],
        "offsets": torch.tensor([0, *itertools.accumulate(len(tokens) for _, _, tokens in chunks)]),
        "seq_lens": torch.tensor([start + len(tokens) for _, start, tokens in chunks]),
    }


def generate(run: Callable[..., Tensor | None], prompts: Sequence[list[int]], length: int) -> list[list[int]]:
    """Extend each prompt greedily to `length` tokens. One more request arrives on each step."""
    texts, cached = [list(prompt) for prompt in prompts], [0] * len(prompts)
    for step in itertools.count():
        active = [request for request, text in enumerate(texts[: step + 1]) if len(text) < length]
        chunks = [(request, cached[request], texts[request][cached[request] :]) for request in active]
        decode = all(cached[request] for request in active)
        batch = Batch(sum(len(tokens) for _, _, tokens in chunks), len(chunks), uniform_decode=decode)
        logits = run(batch, **step_tensors(chunks) if chunks else {})
        if logits is None:  # every rank is idle
            break
        for request, token in zip(active, logits.argmax(1).tolist(), strict=True):
            cached[request] = len(texts[request])
            texts[request].append(token)
    return texts


def requests_of(rank: int) -> tuple[list[list[int]], int]:
    """Prompts and their final length, chosen so that the ranks finish at different times."""
    generator = torch.Generator().manual_seed(rank)
    lengths = torch.randint(2, 9, (2 + rank % 3,), generator=generator).tolist()
    return [torch.randint(VOCABULARY, (n,), generator=generator).tolist() for n in lengths], 12 + 8 * (rank % 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--capture-collectives", action="store_true", help="let decode steps run FULL")
    parser.add_argument("--compiler", default="inductor", choices=["inductor", "eager"])
    args = parser.parse_args()
    config = Config(
        max_cudagraph_capture_size=16,
        max_num_seqs=MAX_REQUESTS,
        capture_collectives=args.capture_collectives,
        compiler=args.compiler,
    )
    with joined() as (device, model_group, cpu_group):
        runner = Runner(Decoder(model_group).to(device), config, INPUTS, group=cpu_group)
        rank = dist.get_rank()
        runner.capture(progress=rank == 0)
        texts = generate(runner.run, *requests_of(rank))
        print(f"rank {rank}: steps {cgbackend.stats().steps}, tokens {texts}\n", end="", flush=True)


if __name__ == "__main__":
    main()

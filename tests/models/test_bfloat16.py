"""In bfloat16, what users run is as accurate as eager. With `-s`, each test prints its error over eager's."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from cgbackend.integrations.transformers import enable
from cgbackend.passes import pieces, rewrites
from tests.helpers import SMOL, compiled, counting
from tests.precision import assert_as_accurate, in_float64

pytestmark = pytest.mark.inductor

TEXT = (
    "The river rises in the hills to the north and runs for ninety miles before it reaches the sea. In spring, when "
    "the snow melts, it floods the low fields, and the farmers move their sheep to higher ground. A stone bridge of "
    "five arches was built in 1784, and it still carries the road to the market town. Salmon return each autumn, and "
    "people come from far away to watch them leap the weir below the old mill, which is now a small museum."
)


@pytest.mark.hub
def test_the_logits_of_smollm2(device):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).to(device).eval()
    ids = AutoTokenizer.from_pretrained(SMOL)(TEXT, return_tensors="pt").input_ids[0].to(device)
    prompt_len, new_tokens = 8, 4
    texts = ids.unfold(0, prompt_len + new_tokens, 5)[:16]
    exact = in_float64(model)(texts).logits[:, prompt_len - 1 : -1]

    def logits_along(text):
        """Every run is made to follow the same tokens."""
        output = model.generate(
            text[None, :prompt_len],
            attention_mask=torch.ones_like(text[None, :prompt_len]),
            prefix_allowed_tokens_fn=lambda row, so_far: [int(text[len(so_far)])],
            max_new_tokens=new_tokens,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
        )
        return torch.cat(output.logits)

    eager = torch.stack([logits_along(text) for text in texts])
    enable(model)
    logits_along(texts[0])
    with counting() as steps:
        ours = torch.stack([logits_along(text) for text in texts])
    assert steps == {"PIECEWISE": len(texts), "FULL": len(texts) * (new_tokens - 1)}
    for name, rows in {"prefill": slice(1), "decode": slice(1, None)}.items():
        print(name, assert_as_accurate(name, ours[:, rows], eager[:, rows], exact[:, rows]))


def replay_is_accurate(function, inputs, mode):
    """`inputs` are in bfloat16, and `function` may write them."""
    fast = compiled(function, compiler="inductor")
    ours, theirs = [x.clone() for x in inputs], [x.clone() for x in inputs]
    wide = [x.double() if x.is_floating_point() else x.clone() for x in inputs]
    fast(*ours)
    with counting() as steps:
        found = fast(*ours)
    assert steps == {mode: 1}
    print(assert_as_accurate(function.__name__, found, function(*theirs), function(*wide)))


def spy(monkeypatch, module, name):
    """A list of what the function has returned."""
    results, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: results.append(function(*args)) or results[-1])
    return results


def normal(*shape, device="cpu"):
    return torch.randn(shape, device=device).bfloat16()


def each_head_twice(x):
    batch, heads, keys, width = x.shape
    return x[:, :, None].expand(batch, heads, 2, keys, width).reshape(batch, 2 * heads, keys, width)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_linear_with_few_rows(rows, monkeypatch):
    def linear(x, weight, bias):
        return F.linear(x, weight, bias)

    rewritten = spy(monkeypatch, pieces, "call_kernel")
    replay_is_accurate(linear, [normal(rows, 1536), normal(577, 1536), normal(577)], "PIECEWISE")
    assert rewritten


def test_repeated_heads_as_grouped_query_attention(monkeypatch):
    def attention(q, k, v):
        return F.scaled_dot_product_attention(-q, each_head_twice(k), each_head_twice(v), is_causal=True)

    folded = spy(monkeypatch, rewrites, "_unrepeated")
    replay_is_accurate(attention, [normal(2, 4, 50, 64), normal(2, 2, 50, 64), normal(2, 2, 50, 64)], "PIECEWISE")
    assert folded and None not in folded


def test_attention_over_a_static_cache(device, monkeypatch):
    capacity = 1024

    def decode(q, keys, values, position):
        keys.index_copy_(2, position, q[:, :2])
        mask = (torch.arange(capacity, device=device) <= position).view(1, 1, 1, -1)
        return F.scaled_dot_product_attention(q, each_head_twice(keys), each_head_twice(values), mask)

    rewritable, kernels = (spy(monkeypatch, rewrites, name) for name in ("_is_masked_decode", "_use_decode_kernel"))
    q, keys, values = (normal(4, heads, n, 64, device=device) for heads, n in ((4, 1), (2, capacity), (2, capacity)))
    replay_is_accurate(decode, [q, keys, values, torch.tensor([capacity - 50], device=device)], "FULL")
    assert any(rewritable)
    assert kernels


def test_the_rule_catches_a_sum_that_accumulates_in_bfloat16():
    x, weight = normal(1536), normal(577, 1536)
    careless = sum((x * weight).unflatten(1, (48, 32)).sum(2).unbind(1))
    with pytest.raises(AssertionError, match="from the float64 result"):
        assert_as_accurate("a careless sum", careless, F.linear(x, weight), F.linear(x.double(), weight.double()))

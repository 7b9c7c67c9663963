"""The padding rules are tested, not trusted: wherever the proof admits an op, filler must leave the real rows alone.

For a sample call, every axis of one length becomes the token axis. If the proof admits the call, it is run again with
filler rows of NaN and of huge values, and the real rows are compared.
"""

import functools
import itertools
import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from cgbackend.passes import padding, padding_rules
from cgbackend.passes.padding import Rows
from cgbackend.passes.probe import probe
from cgbackend.passes.shapes import plain
from cgbackend.program.rows import cut
from tests.kernels.test_quantised import packed_int4

FILLER_ROWS = 3
UNDEFINED = [{"aten::empty"}, {"aten::empty_like"}, {"aten::new_empty"}]
aten = torch.ops.aten


def judge(function, leaves, structure, axes, length):
    """The probe and the results' layouts, if the proof admits the call with these (leaf, axis) pairs as its tokens."""
    from torch._dynamo.source import LocalSource

    env, source = ShapeEnv(), LocalSource("tokens")
    mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
    symbol = env.create_symbol(length, source, DimDynamic.DYNAMIC)
    tokens = env.create_symintnode(symbol, hint=length, source=source)
    fakes, given = list(leaves), []
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            with mode:
                fakes[i] = torch.empty(
                    [tokens if (i, d) in axes else n for d, n in enumerate(leaf.shape)], dtype=leaf.dtype
                )
            given.append(tuple(Rows(symbol) if (i, d) in axes else None for d in range(leaf.dim())))
    call = functools.partial(invoke, function, fakes, structure)
    try:
        with mode, torch._dispatch.python.enable_python_dispatcher():
            call()  # as Dynamo would, to collect its guards
        if env.replacements or not all(guard.expr.subs(symbol, length + FILLER_ROWS) for guard in env.guards):
            return None
        seen = probe(call, [fake for fake in fakes if isinstance(fake, torch.Tensor)], size, mode)
    except Exception:  # not a valid call at other lengths, or one that cannot be traced
        return None
    layouts = None if seen.reads_host else padding.judge_calls(seen, given, frozenset([symbol]))
    return None if layouts is None or isinstance(layouts, padding.Why) else (seen, layouts)


def size(value):
    return value if isinstance(value, int) else plain(value.node.expr)


def invoke(function, leaves, structure):
    args, kwargs = tree_unflatten(leaves, structure)
    return function(*args, **kwargs)


def with_filler(leaves, axes, filler):
    """Integers may be indices, so their filler repeats the last real row, as it does at run time."""
    padded = [leaf.clone(memory_format=torch.contiguous_format) if torch.is_tensor(leaf) else leaf for leaf in leaves]
    for i, dim in axes:
        last = padded[i].narrow(dim, -1, 1)
        last = torch.full_like(last, filler) if last.is_floating_point() or last.is_complex() else last
        padded[i] = torch.cat([padded[i], *[last] * FILLER_ROWS], dim)
    return padded


def choices_of_axes(leaves):
    """For each length: all the axes that have it, those at one distance from either end, and each alone."""
    tensors = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    found = {}
    for length in sorted({size for tensor in tensors.values() for size in tensor.shape} - {0, 1}):
        axes = [(i, d) for i, tensor in tensors.items() for d, size in enumerate(tensor.shape) if size == length]
        for i, d in axes:
            back = tensors[i].dim() - d
            groups = ([a for a in axes if tensors[a[0]].dim() - a[1] == back], [a for a in axes if a[1] == d], [(i, d)])
            found |= {frozenset(group): length for group in (*groups, axes)}
    return found.items()


def check_call(function, args, kwargs, most=None):
    """Counts, by ATen op, the admitted choices of token axes. Each has been checked."""
    leaves, structure = tree_flatten((args, kwargs))
    admitted = Counter()
    for axes, length in itertools.islice(choices_of_axes(leaves), most):
        if (verdict := judge(function, leaves, structure, axes, length)) is None:
            continue
        seen, layouts = verdict
        wanted = tree_leaves(invoke(function, with_filler(leaves, (), 0), structure))
        for filler in (torch.nan, 1e30, -1e30):
            found = tree_leaves(invoke(function, with_filler(leaves, axes, filler), structure))
            for a, b, layout in zip(found, wanted, layouts, strict=True):
                if isinstance(b, torch.Tensor):
                    padded = [
                        (d, length, length + FILLER_ROWS, rows.inner) for d, rows in enumerate(layout or ()) if rows
                    ]
                    a = cut(a, [(*axis[:3], int(axis[3])) for axis in reversed(padded)])
                    where = f"{sorted(seen.names)} with token axes {sorted(axes)} and filler {filler}"
                    assert a.shape == b.shape, where
                    if seen.names - {"aten::detach"} not in UNDEFINED:
                        torch.testing.assert_close(a, b, equal_nan=True, rtol=1e-4, atol=1e-4, msg=where)
        admitted.update(name if name.endswith("__") else name.removesuffix("_") for name in seen.names)
    return admitted


def r(*shape):
    return torch.randn(shape)


def below(limit, *shape):
    return torch.randint(limit, shape)


def table_cases():
    """A call for each op in the table, on tensors whose axes could each be the tokens."""
    x, ints, index = r(3, 4), below(5, 3, 4), below(4, 3, 2)
    unary = """clone alias detach lift_fresh zero zeros_like ones_like empty_like gelu silu mish softplus hardtanh
        hardsigmoid hardswish leaky_relu elu celu t"""
    along = """cumsum cumprod logcumsumexp cummax cummin sort glu sum nansum mean prod amax amin max min argmax argmin
        any all logsumexp _safe_softmax unsqueeze"""
    yield from ((getattr(aten, name), x) for name in unary.split())
    yield from ((getattr(aten, name), r(6, 4), dim) for name in along.split() for dim in (0, -1))
    yield from ((getattr(aten, f"__{name}__"), ints, ints) for name in ("lshift", "rshift"))
    yield from ((getattr(aten, name), x, r(3, 4)) for name in ("copy", "floor_divide", "rsub", "polar", "complex"))
    for factory in (torch.zeros, torch.ones, torch.empty, functools.partial(torch.full, fill_value=2.0)):
        yield (lambda t, factory=factory: factory(t.shape)), x
    yield (lambda t: (t.new_zeros(t.shape), t.new_ones(t.shape), t.new_full(t.shape, 2))), x
    yield (lambda t: t.new_empty(t.shape)), x
    for dim in (0, 1):
        yield from ((op, x, dim, False) for op in (aten._softmax, aten._log_softmax))
        yield from ((op, x, 2, dim) for op in (aten.topk, aten.split, aten.unsafe_split))
        yield from ((op, [x, r(3, 4)], dim) for op in (torch.cat, torch.stack))
        yield from ((op, x, dim, below(3, 3, 4), r(3, 4)) for op in (torch.scatter, torch.scatter_add))
        yield torch.scatter_reduce, x, dim, below(3, 3, 4), r(3, 4), "amax"
        yield from ((op, x, dim) for op in (torch.var, torch.std, torch.var_mean, torch.std_mean))
        yield torch.gather, x, dim, below(3, 3, 4)
        yield torch.index_select, x, dim, below(3, 5)
        yield torch.flip, x, [dim]
        yield torch.roll, x, 1, dim
        yield torch.select, x, dim, -1
        yield torch.unbind, x, dim
        yield torch.linalg.vector_norm, x, 2, dim
    yield from [
        (torch.Tensor.double, x),
        (torch.Tensor.fill_, x, 2),
        (torch.full_like, x, 2),
        (F.threshold, x, 0.1, 2.0),
        (torch.where, x > 0, x, r(4)),
        (torch.masked_fill, x, r(3, 1) > 0, 2),
        (lambda t: t[:, None].expand(-1, 2, -1), x),
        (lambda t: t[:, 1:], x),
        (torch.Tensor.repeat, x, 1, 2),
        (torch.split_with_sizes, x, [1, 3], 1),
        (torch.tril, r(2, 3, 4)),
        (torch.triu, r(2, 3, 4)),
        (F.layer_norm, x, [4], r(4), r(4)),
        (F.rms_norm, x, [4], r(4)),
        (F.pad, x, [1, -1]),
        (torch.permute, r(2, 3, 4), [2, 0, 1]),
        (torch.transpose, r(2, 3, 4), 0, -1),
        (torch.matmul, r(2, 1, 3, 4), r(5, 4, 6)),
        (torch.mm, x, r(4, 5)),
        (torch.mv, x, r(4)),
        (torch.bmm, r(2, 3, 4), r(2, 4, 5)),
        (torch.addmm, r(5), x, r(4, 5)),
        (torch.baddbmm, r(3, 1), r(2, 3, 4), r(2, 4, 5)),
        (F.linear, x, r(5, 4), r(5)),
        (torch._weight_int8pack_mm, r(3, 16), below(5, 8, 16).to(torch.int8), r(8)),
        (lambda t, w, s: torch._weight_int4pack_mm_for_cpu(t, w, 32, s), r(3, 64), *packed_int4(r(16, 64))[:2]),
        (F.embedding, index, r(4, 5)),
        (lambda t, i: t[:, i], r(5, 4), index),
        (lambda t, i: t[i, :, i], r(4, 5, 6), index),
        (F.conv1d, r(2, 3, 6), r(4, 3, 1)),
        *((F.scaled_dot_product_attention, *(r(*batch, 3, 4) for _ in "qkv")) for batch in ((), (2,), (2, 5))),
        (lambda t: t.view(-1, t.shape[-1]), r(2, 3, 4)),
        (lambda t: t.view(t.shape[1], -1), x),
        (lambda t: t.view(torch.float64), x),
        (lambda t: aten._unsafe_view(t, [-1]), x),
        (torch.squeeze, r(3, 1, 4), 1),
        (lambda t: torch.view_as_real(torch.view_as_complex(t)), r(3, 2)),
    ]


def test_every_rule_admits_a_call_and_holds():
    admitted = sum((check_call(function, args, {}) for function, *args in table_cases()), Counter())
    # Collectives need ranks, and are tested there.
    table = {name for name in (*padding_rules.RULES, *padding_rules.RESHAPES) if name.startswith("aten::")}
    assert not table - admitted.keys()


@pytest.mark.parametrize(
    ("name", "function"), [("cumsum", lambda t: t.flip(0).cumsum(0)), ("_softmax", lambda t: t.softmax(0))]
)
def test_a_wrong_rule_is_caught(name, function, monkeypatch):
    monkeypatch.setattr(padding_rules, "rule_for", lambda op, name: padding_rules.pointwise)
    with pytest.raises(AssertionError, match=name):
        check_call(function, (r(3, 4),), {})


@pytest.mark.parametrize(
    ("every", "samples", "choices"), [(25, 2, 2), pytest.param(1, 12, 4, marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_torchs_own_samples(every, samples, choices):
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db

        admitted, ops, failures = Counter(), 0, []
        for info in op_db[::every]:
            dtype = next((d for d in (torch.float32, torch.int64) if d in info.supported_dtypes("cpu")), None)
            usable = [s for s in info.sample_inputs("cpu", dtype) if _is_usable(s)] if dtype else []
            before = admitted.total()
            for sample in usable[:: -(-len(usable) // samples) or 1]:
                try:
                    admitted += check_call(info.op, (sample.input, *sample.args), sample.kwargs, choices)
                except Exception as error:
                    failures.append(f"{info.name}: {error!r} in {sample.summary()}")
            ops += admitted.total() > before
    print(
        f"\n{ops} of {len(op_db[::every])} OpInfos admitted, with {len(admitted)} ATen ops in {admitted.total()} checks"
    )
    assert not failures, "\n".join(failures)
    assert ops > len(op_db[::every]) // 4


def _is_usable(sample):
    tensors = [leaf for leaf in tree_leaves((sample.input, sample.args, sample.kwargs)) if torch.is_tensor(leaf)]
    small = all(tensor.layout is torch.strided and tensor.numel() < 5000 for tensor in tensors)
    return small and any(size > 1 for tensor in tensors for size in tensor.shape)

"""The C++ kernels as other CPUs would build them, the forms that run without them, and what only they promise."""

import ctypes
import functools
import itertools
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from cgbackend.background import worker
from cgbackend.kernels import linears as linears_module
from cgbackend.kernels.cpu import library, native
from cgbackend.kernels.decode import decode_attention, mask_extent
from cgbackend.kernels.linears import linears
from cgbackend.kernels.paged import paged_attention, write_kv
from tests.kernels import test_decode, test_linears, test_paged, test_prompt, test_quantised, test_sampling
from tests.kernels.reference import Step, normal
from tests.precision import assert_as_accurate

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
NARROWER = {"no bfloat16": ["-mno-avx512bf16"], "avx2": ["-mno-avx512f"], "four lanes": ["-mno-avx"]}
NARROWER = NARROWER if platform.machine() == "x86_64" else {}


@pytest.fixture(autouse=True)
def is_built():
    """The PyTorch forms give right values too, so no other check would notice that the library does not build."""
    assert native.load() is not None


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def built_with(flags, folder, monkeypatch):
    monkeypatch.setattr(library, "_FLAGS", (*library._FLAGS, *flags))
    worker.build(*library._request(folder))
    return library._open(next(folder.glob("*.so")).read_bytes())


@pytest.mark.parametrize("form", ["this CPU", *NARROWER, "no library"])
def test_every_form_gives_the_same_values(form, tmp_path, monkeypatch, threads):
    if form != "this CPU":
        other = built_with(NARROWER[form], tmp_path, monkeypatch) if form in NARROWER else None
        monkeypatch.setattr(native, "load", lambda: other)
        monkeypatch.setattr(native, "_kernel_address", functools.cache(native._kernel_address.__wrapped__))
    monkeypatch.setattr(linears_module, "most_rows", lambda *form: 1000)
    threads(3)
    test_sampling.check("cpu", 150)
    for dtype in DTYPES:
        for rows in (1, 7, 70, 401):
            test_linears.check("cpu", rows, 301, (130, 33, 2), dtype, biased=(1,), spare_columns=1)
            for weights in test_quantised.FORMS:
                test_quantised.check(weights, rows, dtype)
        test_linears.check("cpu", 7, 302, (130, 33, 2), dtype, biased=(1,), spare_columns=2)  # even, so read in pairs
        test_linears.check("cpu", 70, 302, (130, 33, 2), dtype, biased=(1,), spare_columns=2)
        if form != "no library":
            test_prompt.check(dtype, 53, 71)
        test_decode.check("cpu", test_decode.spans(300, (0, 270), (66, 70), (0, 0)), sizes=(90, 21), dtype=dtype)
        for name in ("verification", "split decode", "filler", "odd blocks", "split window"):
            step = replace(test_paged.STEPS[name], dtype=dtype)
            test_paged.check(step, step.arguments("cpu"))
        k, caches = normal(3, 2, 5, dtype=dtype), torch.zeros(2, 2, 4, 2, 5, dtype=dtype)
        write_kv(k, -k, *caches, torch.tensor([6, -1, 0]))
        assert torch.equal(caches.flatten(1, 2)[:, [6, 0]], torch.stack([k, -k])[:, [0, 2]])
        assert caches.count_nonzero() == 40


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_s_result_depends_neither_on_other_rows_nor_on_threads(dtype, threads):
    x, weight = normal(7, 576, dtype=dtype), normal(193, 576, dtype=dtype, seed=1)
    threads(1)
    alone = torch.cat([linears(row[None], [weight], [None])[0] for row in x])
    threads(3)
    assert torch.equal(linears(x, [weight], [None])[0], alone)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_precision_is_as_accurate_as_eager(dtype, threads, monkeypatch):
    """The attention has so few heads that its keys are split among the threads, and one part is all masked."""
    monkeypatch.setattr(linears_module, "most_rows", lambda *form: 1000)
    threads(3)
    for rows, width in itertools.product((3, 53), (1026, 1027)):
        x, weight = normal(rows, width, dtype=dtype), normal(131, width, dtype=dtype, seed=1)
        assert_as_accurate("linears", *linears(x, [weight], [None]), x @ weight.T, x.double() @ weight.double().T)
    q, k, v = (
        normal(1, heads, keys, 72, dtype=dtype, seed=i) for i, (heads, keys) in enumerate([(11, 1), *[(1, 1999)] * 2])
    )
    mask = (torch.arange(1999) >= 700).view(1, 1, 1, -1)
    eager, exact = (sdpa(q.to(each), k.to(each), v.to(each), mask, enable_gqa=True) for each in (dtype, torch.float64))
    assert_as_accurate("attention", decode_attention(q, k, v, mask, mask_extent(mask), None), eager, exact)
    assert not decode_attention(q, k, v, mask & False, mask_extent(mask), None).any()
    v[0, 0, 1500] = torch.nan
    assert decode_attention(q, k, v, mask, mask_extent(mask), None).isnan().all()


def test_one_team_serves_a_run_of_kernels_in_several_threads_at_once(threads):
    """Each product reads the last one's result, so a task that is lost, repeated or late would show."""
    turn = torch.eye(256).roll(1, 0)

    def run(rows):
        torch.set_num_threads(3)
        x, y = normal(rows, 256), torch.empty(rows, 256)
        wanted = x.roll(2 * 50 * 3, 1)
        pair = [linears_module.launch(a, [(b, turn, None, None, None)]) for a, b in ((x, y), (y, x))]
        (launches,) = native.join(pair * 50)
        for _ in range(3):
            launches()
        return torch.equal(x, wanted)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(run, (1, 5, 40), timeout=120))


def test_an_error_inside_a_team_reaches_the_caller(threads):
    threads(2)
    x, weight, out, cache = normal(1, 256), normal(256, 256), torch.empty(1, 256), torch.zeros(1, 4, 1, 8)
    product = linears_module.launch(x, [(out, weight, None, None, None)])
    slots = torch.tensor([4])
    bad = native.kernel("write_kv", cache[0, :1], cache[0, :1], cache, cache, slots)
    with pytest.raises(ValueError, match="slots holds 4"):
        native.run(native.join([product, product, bad]))
    out.zero_()
    native.run(native.join([product, product]))
    torch.testing.assert_close(out, x @ weight.T, atol=1e-4, rtol=1e-4)


def test_the_library_s_product_takes_over_for_many_rows(monkeypatch):
    monkeypatch.setattr(linears_module, "most_rows", lambda *form: 2)
    for dtype in DTYPES:
        test_linears.check("cpu", 3, 40, (24, 9), dtype, biased=(1,), spare_columns=2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("special", [torch.nan, torch.inf, 1e-7])
def test_special_values_pass_through(dtype, special):
    weight = torch.zeros(4, 40, dtype=dtype)
    weight[2, 37] = special
    (found,) = linears(torch.ones(1, 40, dtype=dtype), [weight], [None])
    torch.testing.assert_close(found[0], weight[:, 37], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("spoiled", ["k", "v"])
def test_a_nan_among_the_visible_keys_is_not_hidden(spoiled):
    q, mask = normal(1, 2, 1, 8), torch.ones(1, 1, 1, 50, dtype=torch.bool)
    cache = {name: normal(1, 1, 50, 8) for name in "kv"}
    cache[spoiled][0, 0, 40] = torch.nan
    assert decode_attention(q, cache["k"], cache["v"], mask, mask_extent(mask), None).isnan().all()


def test_scores_far_apart():
    test_decode.check("cpu", test_decode.spans(200, (0, 200)), dtype=torch.float16, scale=30.0)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("block_table", 10**6, IndexError, "block_table names block 1000000"),
        ("block_table", -1, IndexError, "block_table names block -1"),
        ("query_start_loc", 99, ValueError, "query_start_loc must rise"),
        ("seq_lens", 10**6, ValueError, "block_table has room"),
    ],
)
def test_values_that_would_reach_outside_a_tensor_are_refused(name, value, error, message):
    arguments = Step([(1, 40), (1, 3)]).arguments("cpu")
    arguments[name][-1] = value
    with pytest.raises(error, match=message):
        paged_attention(**arguments)


def test_launches_take_any_number_of_arguments_up_to_the_limit():
    seen = []
    for count in (0, 7, native.MAX_ARGUMENTS):
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(lambda *words: seen.append(words))
        native.call(native.address(function), range(-1, count - 1))()
        assert seen.pop() == tuple(range(-1, count - 1))
    assert native.call(1, range(native.MAX_ARGUMENTS + 1)) is None
    assert native.call(1, [0.5]) is None


def test_autocast_changes_neither_form():
    for rows in (16, 17):
        arguments = Step([(rows, rows)]).arguments("cpu")
        with torch.autocast("cpu"):
            found = paged_attention(**arguments)
        assert torch.equal(found, paged_attention(**arguments))


def test_rows_may_be_copied_within_a_cache():
    caches = normal(2, 1, 4, 1, 8)
    before = caches.clone()
    write_kv(*caches[:, 0, :3], *caches, torch.tensor([1, 2, 3]))
    assert torch.equal(caches[:, 0, 1:], before[:, 0, :3])

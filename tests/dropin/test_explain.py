import inspect
import io
import itertools

import pytest
import torch

import cgbackend
from cgbackend.passes import padding
from cgbackend.scope.reasons import Reason
from tests.helpers import compiled


@pytest.fixture
def explained(monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")

    def explained():
        cgbackend.explain(text := io.StringIO())
        return text.getvalue()

    return explained


def centered(x, weight):
    x = x @ weight
    x = x - x.mean(0)
    return x @ weight


def run(fn, lengths):
    weight = torch.nn.Parameter(torch.randn(8, 8))
    for length in lengths:
        x = torch.randn(length, 8)
        torch._dynamo.mark_dynamic(x, 0)
        fn(x, weight)
    return weight


def test_cuts_sizes_waste_memory_and_fallbacks(explained):
    weight = run(compiled(centered, max_cudagraph_capture_size=16), [5, 6, 6, 13, 12, 40])
    text = explained()
    line = inspect.getsourcelines(centered)[1] + 2
    (cut,) = (row for row in text.splitlines() if padding.MIXES in row)
    assert "`mean` at " in cut
    assert f"test_explain.py:{line} " in cut
    assert "Steps: 0 FULL, 3 PIECEWISE, 3 NONE" in text
    assert "Captured as PIECEWISE at 8, 16 tokens" in text
    assert "Padding waste: 8 of 32" in text
    assert "4 live graphs" in text
    assert "Fallback (1x): more tokens than the largest size\n  Fix: Raise max_cudagraph_capture_size" in text
    assert Reason.WARM_UP.fix in text
    del weight


def test_it_says_when_the_backend_was_never_called(explained):
    compiled(centered)
    assert "has not been called" in explained()


def test_it_says_when_dynamo_gave_up(explained):
    fn = compiled(lambda x, name: x + len(name))
    fn(torch.ones(2), "")
    assert "recompile limit" not in explained()
    with torch._dynamo.config.patch(recompile_limit=1):
        fn(torch.ones(2), "other")
    assert "recompile limit" in explained()


def test_a_name_that_looks_like_markup_stays_text(explained):
    scope = {}
    exec(compile(inspect.getsource(centered), "[/bold][red].py", "exec"), scope)
    run(compiled(scope["centered"]), [5])
    assert "[/bold][red].py:3" in explained()


@pytest.mark.parametrize("n", [1, 2, 3])
def test_suggested_sizes_waste_the_least_on_the_traffic_seen(n):
    lengths = [3, 3, 3, 7, 9, 9, 20, 21, 21, 40]
    run(compiled(centered), lengths)

    def waste(sizes):
        return sum(min(size for size in sizes if size >= length) - length for length in lengths)

    best = min(waste((*smaller, 40)) for smaller in itertools.combinations(range(1, 40), n - 1))
    assert len(cgbackend.suggest_sizes(n)) == n
    assert waste(cgbackend.suggest_sizes(n)) == best


def test_a_model_that_has_not_run_since_the_reset_is_left_out(explained):
    kept = compiled(centered)
    run(kept, [5])
    cgbackend.reset()
    compiled(lambda x: x.sin())(torch.ones(3))
    assert "centered" not in explained()
    run(kept, [5])
    assert "centered" in explained()


def test_it_opens_with_the_verdict_and_the_best_change(explained):
    run(compiled(centered, max_cudagraph_capture_size=16), [5, 6, 6, 6, 6, 6, 6, 40, 40, 41])
    verdict, change = explained().splitlines()[:2]
    assert verdict == "Verdict: 0% of steps ran FULL, 60% PIECEWISE and 40% NONE."
    assert change.startswith("Best change: Raise max_cudagraph_capture_size")


def test_no_change_is_suggested_where_none_would_help(explained):
    weight = run(compiled(centered), [8] * 10)
    assert explained().splitlines()[1].startswith("Best change: None.")
    del weight


def test_repeated_cuts_are_grouped_at_the_user_s_line(explained):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.across_tokens = torch.nn.Linear(8, 8), torch.nn.Softmax(0)

        def forward(self, x):
            return self.across_tokens(self.linear(x))

    fast = compiled(torch.nn.Sequential(*(Layer() for _ in range(5))), dynamic=True)
    fast(torch.randn(5, 8))
    (cut,) = (row for row in explained().splitlines() if "softmax" in row)
    assert cut.startswith("  5x ")
    assert f"test_explain.py:{inspect.getsourcelines(Layer.forward)[1] + 1} " in cut
    assert "torch/nn" not in cut


@pytest.mark.parametrize("mistake", [("report.txt",), (None, "report.txt"), (None, torch.nn.Identity())])
def test_it_takes_only_an_open_file(mistake):
    with pytest.raises(TypeError, match="open file"):
        cgbackend.explain(*mistake)

"""Host reads, errors in mid-capture, threads and random numbers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cgbackend
from cgbackend import split_op
from cgbackend.engines.guard import capturing
from cgbackend.scope.reasons import Reason
from tests.faults.twins import Between, Net, Twins, check, rows
from tests.helpers import counting

HOST_READS = {
    "item": lambda self, h: h * h.sum().item(),
    "mask": lambda self, h: h * h[h > 0].sum(),
    "nonzero": lambda self, h: h * (h > 0).nonzero().shape[0],
}


@pytest.mark.parametrize("name", HOST_READS)
def test_a_host_read_in_the_graph(name, door, device):
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        modes = Twins(Between(middle=HOST_READS[name]), door, "FULL", device).steps(3, 3, 3)
    assert modes == ["NONE", "PIECEWISE", "PIECEWISE"]
    assert cgbackend.stats().reasons[Reason.HOST_READ]


def test_a_branch_on_a_value_breaks_the_graph(mode, device):
    class Model(Net):
        def forward(self, x):
            h = self.first(x)
            return self.second(h) if x[0, 0].item() > 0 else self.first(h)

    pair = Twins(Model(), "drop-in", mode, device)
    modes = [pair.step(x=rows(3).abs() * sign) for sign in (1, -1) * 3]
    assert modes[-2:] == [mode] * 2


@pytest.mark.parametrize("read", [torch.Tensor.item, lambda t: t.tolist(), lambda t: float(t.cpu().numpy())])
def test_a_host_read_in_a_declared_op(read, door, device):
    scale = split_op(lambda h: h * read(h[0, 0]), filler_safe=True)
    pair = Twins(Between(middle=lambda self, h: scale(h)), door, "FULL", device)
    assert pair.steps(3, 3, 3, 3) == ["NONE", "NONE", "PIECEWISE", "PIECEWISE"]
    assert cgbackend.stats().reasons[Reason.CAPTURE_FAILED]


def counts_then_calls(op):
    def middle(self, h):
        self.calls.add_(1)
        return op(h)

    return Between(middle=middle, calls=torch.zeros(1))


def test_an_interrupt_in_mid_capture_changes_nothing(door, device):
    interrupts = [True]

    @split_op(filler_safe=True)
    def interrupted(h):
        if capturing() and interrupts:
            raise KeyboardInterrupt
        return h * 2

    pair = Twins(counts_then_calls(interrupted), door, "FULL", device)
    pair.steps(3)
    with pytest.raises(KeyboardInterrupt):
        pair.call(None, {"x": rows(3).to(device)})
    interrupts.clear()
    pair.check_state()
    assert pair.steps(3, 3) == ["FULL"] * 2
    assert "tolist" not in vars(torch.Tensor)


def test_the_users_own_error_comes_through(twins, device):
    errors = []

    @split_op(filler_safe=True)
    def failing(h):
        if errors:
            raise errors[0]
        return h * 2

    pair = twins(Between(middle=lambda self, h: failing(h)))
    pair.steps(3)
    errors.append(ZeroDivisionError("mine"))
    with pytest.raises(ZeroDivisionError, match="mine"):
        pair.call(None, {"x": rows(3).to(device)})
    errors.clear()
    assert pair.steps(3, 3)[1] in (pair.mode, "PIECEWISE")


def test_each_thread_gets_its_own_result(twins, device):
    double = split_op(lambda h: h * 2, filler_safe=True)
    pairs = [twins(Between(middle=lambda self, h: h + double(h))), twins(Net())]
    for pair in pairs:
        pair.steps(3)  # the threads will race to capture
    barrier = threading.Barrier(4)

    def work(number):
        pair = pairs[number % 2]
        barrier.wait(60)
        with torch.no_grad():
            for _ in range(25):
                x = rows(3).to(device)
                check("the result", pair.call(None, {"x": x}), pair.eager(x))

    with counting() as steps, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert steps == {pairs[0].mode: 100}


def test_replays_draw_new_numbers_and_a_seed_repeats_them(twins, device):
    def middle(self, h):
        torch.rand(3, device=h.device)  # unused, but it moves the stream
        return torch.nn.functional.dropout(h, 0.5) + torch.randn_like(h)

    pair, x = twins(Between(middle=middle)).warm(), rows(3).to(device)
    draws = []
    with counting() as steps:
        for _ in range(2):
            torch.manual_seed(7)
            draws.append([pair.call(None, {"x": x}) for _ in range(2)])
    assert steps == {pair.mode: 4}
    assert not torch.equal(*draws[0])
    check("the second run", draws[1], draws[0])

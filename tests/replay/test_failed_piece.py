"""A piece that cannot be captured runs between the others, which replay."""

import pytest
import torch

import cgbackend
from cgbackend import split_op
from cgbackend.engines import CaptureError
from cgbackend.engines.guard import Guard
from tests.faults.twins import Net, Twins

cut = split_op(lambda h: h * 2, filler_safe=True)


class ThreePieces(Net):
    """Each piece has an op of its own, and each hands a value straight to the next."""

    def forward(self, x):
        a = self.first(x).sin()
        b = self.second(cut(a) + a).tanh()
        return self.first(cut(b) + a * b).cos()


def refuse(monkeypatch, *names):
    original = Guard.on_op

    def on_op(self, op, args, kwargs):
        if op.overloadpacket.__name__ in names:
            raise CaptureError(f"{op} is refused")
        return original(self, op, args, kwargs)

    monkeypatch.setattr(Guard, "on_op", on_op)


def counted(text):
    return sum(count for reason, count in cgbackend.stats().reasons.items() if text in reason)


@pytest.mark.parametrize("door", ["drop-in", "runner"])
@pytest.mark.parametrize("refused", [("sin",), ("tanh",), ("cos",), ("sin", "tanh")], ids="+".join)
def test_the_other_pieces_replay(device, door, refused, monkeypatch):
    refuse(monkeypatch, *refused)
    pair = Twins(ThreePieces(), door, "PIECEWISE", device, verify=refused == ("cos",))
    assert pair.steps(3, 3, 4, 7, 6, 3) == ["NONE", "PIECEWISE", "PIECEWISE", "NONE", "PIECEWISE", "PIECEWISE"]
    assert counted("a piece could not be captured") == 4
    assert cgbackend.stats().live_graphs == 2 * (3 - len(refused))


def test_with_no_piece_left_the_step_is_not_called_piecewise(device, monkeypatch):
    refuse(monkeypatch, "sin", "tanh", "cos")
    assert Twins(ThreePieces(), "drop-in", "PIECEWISE", device).steps(3, 3, 3) == ["NONE"] * 3
    assert counted("the capture failed") == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_piece_whose_op_waits_for_the_device():
    class Model(Net):
        def forward(self, x):
            h = cut(self.first(x))
            # With a tensor for its value, this kernel reads it on the host, below the dispatcher.
            h = self.second(h).masked_fill(h > 0, self.first.bias[0])
            return self.first(cut(h))

    assert Twins(Model(), "drop-in", "PIECEWISE", "cuda").steps(3, 3, 4) == ["NONE", "PIECEWISE", "PIECEWISE"]
    assert counted("a piece could not be captured") == 2

"""The CPU engine replays a simple op straight into its buffer. Each such form must give what the op gives."""

import pytest
import torch

from cgbackend import _torch


def example(argument, dtype):
    tensor = (torch.rand(3, 4) * 3 + 1).to(dtype)
    if argument.name in ("condition", "mask"):
        return torch.rand(3, 4) > 0.5
    examples = {"Tensor": tensor, "number": 2, "bool": True, "int": 1, "float": 0.5, "List[int]": [1]}
    kind = str(argument.type)
    return (examples | {"List[Tensor]": [tensor] * 2}).get(kind[9:-1] if kind.startswith("Optional") else kind)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_every_out_form(dtype):
    names = {name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    packets = [getattr(torch.ops.aten, name) for name in sorted(names)]
    ops = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    tried = 0
    for op in (op for op in ops if _torch.out_form(op) and not _torch.is_composite(op)):
        args = [example(argument, dtype) for argument in op._schema.arguments if not argument.kwarg_only]
        try:
            expected = op(*args)
        except (RuntimeError, TypeError):  # it does not take this type
            continue
        _torch.out_form(op)(*args, out=(out := torch.empty_like(expected)))
        torch.testing.assert_close(out, expected, equal_nan=True, rtol=0, atol=0, msg=str(op))
        tried += 1
    assert tried > 100

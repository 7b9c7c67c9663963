"""A model that `device_map` spreads over two GPUs, and one that is wholly on the second."""

import pytest
import torch
from torch.testing import assert_close

import cgbackend
from cgbackend.scope.reasons import Reason
from tests.cuda.machines import under
from tests.helpers import compiled, counting, executors, loaded_twins
from tests.models.compare import generate_both, generate_unwatched, prompts, twins

pytestmark = pytest.mark.filterwarnings("ignore:CUDA reports that you have 2")
on_two_gpus = (lambda test: test) if torch.cuda.device_count() > 1 else under(SIMGPU_DEVICES="2")


@pytest.mark.parametrize(
    ("compiler", "family"), [("eager", "mistral"), pytest.param("inductor", "llama", marks=pytest.mark.inductor)]
)
@on_two_gpus
def test_device_map_auto(compiler, family, tmp_path):
    window = {"sliding_window": 8} if family == "mistral" else {}
    loading = {"device_map": "auto", "max_memory": {0: 550_000, 1: 2_000_000}}
    model, plain = loaded_twins(tmp_path, loading, family=family, layers=4, compiler=compiler, **window)
    assert [layer.mlp.up_proj.weight.device.index for layer in model.model.layers] == [0, 0, 1, 1]
    inputs = prompts(6, batch=2, padding=2, device="cuda")
    for _ in range(2):
        generate_unwatched(model, plain, inputs)
    traces = cgbackend.stats().traces
    steps = generate_both(model, plain, prompts(5, batch=2, padding=1, device="cuda"), max_new_tokens=8)
    assert steps.decode == {"FULL": 7} and max(steps.graphs[1:]) <= 4 and cgbackend.stats().traces == traces
    _, steps = generate_unwatched(model, plain, inputs, do_sample=True)
    assert steps["FULL"] >= 2 * 5 and steps["PIECEWISE"] >= 2 and not steps["NONE"]
    assert {executor.trace.device.index for executor in executors()} == {0, 1}


def there_and_back(x, near, far, count):
    """Each device's state is read on the other, before and after it is written."""
    y = (x + far.to(x.device)).sin() * count
    count.add_(1)
    far.add_(y.to(far.device) * count.to(far.device))
    near.copy_(far.to(near.device).cos())
    best, where = (far * 2 + torch.rand_like(far)).max(-1)
    return best.to(x.device) + near.sum(-1), where, far[0], y.T


@on_two_gpus
def test_state_is_read_and_written_in_eagers_order():
    def start():
        torch.manual_seed(0)
        return [torch.randn(3, 4, device=device) for device in ("cuda:0", "cuda:0", "cuda:1", "cuda:0")]

    ours, theirs, fast = start(), start(), compiled(there_and_back, cudagraph_mode="FULL")
    for step in range(4):
        torch.manual_seed(step)
        expected = there_and_back(*theirs)
        torch.manual_seed(step)
        with counting() as steps:
            found = fast(*ours)
        assert_close((found, ours), (expected, theirs))
        assert found[2].data_ptr() == ours[2].data_ptr()
        assert set(steps) == {"FULL" if step else "NONE"}

    with_the_cpu = compiled(lambda near, far: near.cpu() + far.cpu())
    assert_close(with_the_cpu(*ours[1:3]), theirs[1].cpu() + theirs[2].cpu())
    assert cgbackend.stats().reasons[Reason.DEVICES] == 1


@on_two_gpus
def test_a_model_on_the_second_gpu():
    model, plain = twins("cuda:1")
    for _ in range(2):
        _, steps = generate_unwatched(model, plain, prompts(5, device="cuda:1"))
    assert steps == {"PIECEWISE": 1, "FULL": 5}
    assert torch.cuda.current_device() == 0

"""What one process folded into a trace must not reach another through `cache_dir`."""

import os

import pytest
import torch

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner
from tests.traces.starts import in_new_process

SAVED = [
    "rank", "world_size", "autocast_switch", "installed_package", "constant_result", "cached_constant_result",
    "enum_lookup", "getenv", "environ", "unset_variable", "cached_function", "standard_library_global", "inner_import",
    "module_has_attribute", "module_lacks_attribute", "hidden_builtin", "dataclass_default", "default_factory",
    "named_tuple_default", "keyword_default", "module_in_a_default", "class_has_attribute", "signature",
    "registered_subclass", "enum_value", "caught_key_error", "missing_count", "caught_attribute_error",
    "layer_lacks_attribute", "function_lacks_attribute", "tensor_lacks_attribute", "key_in_vars",
    "number_of_attributes", "order_of_a_set", "set_as_a_list", "name_error", "imported_module", "split_op_shape",
    "custom_op_shape",
]  # fmt: skip
NOT_SAVED = ["instance_check", "subclass_dispatch", "composite_op", "globals_of_no_module"]


@torch.no_grad()
def run_all(folder, knob):
    """For each model: its result, eager's, the number of traces, and the number of FULL steps."""
    os.environ["KNOB"] = str(knob)
    from tests.traces import folded  # it declares ops and modules, which the other tests should not see

    folded.set_up_process()
    config = Config(cudagraph_capture_sizes=[4], compiler="eager", cache_dir=folder)
    x, results = torch.linspace(-1, 2, 12).view(3, 4), {}
    for name in (*SAVED, *NOT_SAVED):
        cgbackend.reset()
        model = getattr(folded, name)
        runner = Runner(model, config, {"x": PerToken(torch.float32, 4)})
        try:
            found = [runner.run(Batch(3, 3, True), x=x) for _ in range(2)][1].tolist()
        except Exception as error:
            found = repr(error)
        results[name] = found, model(x).tolist(), cgbackend.stats().traces, cgbackend.stats().steps["FULL"]
    return results


@pytest.fixture(scope="module")
def starts(tmp_path_factory):
    """A first process, one that differs from it, and one like the first."""
    folder = tmp_path_factory.mktemp("cache")
    return [in_new_process(run_all, folder, knob) for knob in (1, 2, 1)]


@pytest.mark.parametrize("name", [*SAVED, *NOT_SAVED])
def test_each_process_gets_its_own_value(starts, name):
    if torch.__version__ < "2.12" and name in ("installed_package", "number_of_attributes", "name_error"):
        pytest.skip("this torch cannot trace it")
    found, wanted, traces, full = zip(*(results[name] for results in starts), strict=True)
    assert wanted[0] != wanted[1]
    assert found == wanted
    assert traces == (1, 1, 0 if name in SAVED else 1)
    assert full == ((0, 0, 0) if name == "composite_op" else (1, 1, 1))  # an undeclared op rules FULL out

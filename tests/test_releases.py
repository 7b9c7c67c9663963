"""A release of torch or transformers that we cannot work with gives one error, and leaves the model as it was."""

import importlib
import sys

import pytest
import torch
import transformers

import cgbackend
from cgbackend import _torch
from tests.helpers import tiny_model


def import_again(name, monkeypatch):
    monkeypatch.delitem(sys.modules, name, raising=False)
    importlib.import_module(name)


@pytest.mark.parametrize(
    ("module", "library", "version", "needed"),
    [
        ("cgbackend", "torch", "2.9.1+cu128", "2.11"),
        ("cgbackend.integrations.transformers", "transformers", "4.57.1", "5.17"),
        ("cgbackend.integrations.paged", "transformers", "5.2.0.dev0", "5.17"),
    ],
)
def test_too_old_a_release_is_named(module, library, version, needed, monkeypatch):
    monkeypatch.setattr(sys.modules[library], "__version__", version)
    with pytest.raises(ImportError) as raised:
        import_again(module, monkeypatch)
    assert f"needs {library} {needed} or later, and found {version}" in str(raised.value)


@pytest.mark.parametrize(
    ("library", "owner", "name"),
    [
        (transformers, transformers.GenerationMixin, "_prefill"),
        (transformers, transformers.GenerationMixin, "_prepare_cache_for_generation"),
        (torch, torch._dynamo.convert_frame, "compile_lock"),
        (torch, torch._C._dynamo.guards, "TensorGuards"),
        (torch, torch._dynamo, "mark_static_address"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_private_api_leaves_the_model_as_it_was(library, owner, name, monkeypatch):
    model, enable = tiny_model(layers=1), cgbackend.enable
    before = dict(vars(model))
    _torch.look_up_late_names.cache_clear()
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        with pytest.raises(ImportError) as raised:
            enable(model)
    assert f"{library.__name__} {library.__version__} lacks an API" in str(raised.value) and name in str(raised.value)
    assert vars(model) == before

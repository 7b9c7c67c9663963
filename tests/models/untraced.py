"""For tests of which cache is used and what it holds, which need not pay for tracing."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import StaticCache

from cgbackend.integrations.transformers.static_cache.inspection import Findings
from cgbackend.passes.trace import Trace
from cgbackend.traces.calls import Found, TracedCalls

_TRACE = Trace(torch.fx.Graph(), [], [], {}, {}, [], torch.device("cpu"), findings=Findings())
_NO_EFFECTS = dict.fromkeys(("has_side_effects", "is_random", "runs_user_code"), False)


class _Plain(Found):
    traced = SimpleNamespace(graph=None, record=SimpleNamespace(graph=_TRACE, **_NO_EFFECTS))

    def run(self, is_prompt=False, has_warmed_up=False):
        return self.names()


@contextlib.contextmanager
def without_traces():
    """Each step runs uncompiled, as if its trace had shown nothing wrong. So a hook can see the static cache."""

    def find(self, forward, args, kwargs, checked=None, prompt_kind=None):
        return _Plain(lambda: forward(*args, **kwargs), None)

    with mock.patch.multiple(TracedCalls, find=find, find_again=lambda self, last, checked: last):
        yield


def watch_caches(model):
    """A list that gets the cache that each step's layers see."""
    caches = []

    def hook(module, args, kwargs):
        caches.append(kwargs.get("cache", kwargs.get("past_key_values")))

    model.base_model.register_forward_pre_hook(hook, with_kwargs=True)
    return caches


def static_steps(caches):
    return [isinstance(cache, StaticCache) for cache in caches]

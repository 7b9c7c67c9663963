"""The kernels that transformers fetches from the Hub when it loads a model onto a GPU.

They are ops that nothing describes, so they would rule out FULL, and the compiler could not fuse them with their
neighbours. A layer gets its plain forward back for as long as the model is enabled. A function, such as a recurrent
layer's scan, is only replaced in decode steps, since its plain form may be far slower on a prompt.
"""

import sys
import types
from typing import Any

import torch

_HOLDERS = ("forward", "_old_forward")
"""Under a `device_map`, accelerate's hook is the forward, and calls the second."""


def is_from_hub(module: Any, holder: str = "forward") -> bool:
    """By the very function, since the user may have replaced the Hub's in turn."""
    repository = vars(module).get("_kernel_repo")
    loaded = getattr(sys.modules.get("kernels._internals.layer.layer"), "_CACHED_LAYER", {})
    function = getattr(vars(module).get(holder), "__func__", None)
    return repository in loaded and function is loaded[repository].forward


class HubKernels:
    def __init__(self, model: Any) -> None:
        is_chosen = getattr(model, "kernel_config", None) is not None  # its layers may have no plain forward
        modules = {} if is_chosen else dict(model.named_modules())
        self.layers = [module for module in modules.values() if hasattr(type(module), "kernel_layer_name")]
        self.taken_off: dict[tuple[torch.nn.Module, str], Any] = {}
        self.callers = {name: module for name, module in modules.items() if "_kernel_funcs" in vars(module)}
        self.plain_by_kinds: dict[Any, dict[str, torch.nn.Module]] = {}
        self.plain_calls: list[tuple[tuple[str, ...], dict[str, torch.nn.Module]]] = []
        """For each module that calls a function from the Hub: its path, and its functions in their plain form."""

    def take_off(self) -> None:
        """Again before each call: `train()` and `eval()` put the Hub's kernels back."""
        for module in (module for module in self.layers if "_kernel_repo" in vars(module)):
            for holder in (holder for holder in _HOLDERS if is_from_hub(module, holder)):
                self.taken_off[module, holder] = vars(module).pop(holder)
                if holder != "forward":
                    setattr(module, holder, types.MethodType(type(module).forward, module))
        self.plain_calls = [
            (tuple(path.split(".")), self._plain(tuple((name, type(each)) for name, each in functions.items())))
            for path, module in self.callers.items()
            if any(map(is_from_hub, (functions := module._kernel_funcs).values()))
        ]

    def _plain(self, kinds: tuple[tuple[str, type], ...]) -> dict[str, torch.nn.Module]:
        """Equal layers share the result. Each function has a class of its own, while two may have one name."""
        if kinds not in self.plain_by_kinds:
            self.plain_by_kinds[kinds] = {name: kind() for name, kind in kinds}
        return self.plain_by_kinds[kinds]

    def put_back(self) -> None:
        for (module, holder), forward in self.taken_off.items():
            now = getattr(getattr(module, holder, None), "__func__", None)
            if "_kernel_repo" in vars(module) and now is type(module).forward:  # or it has been changed on purpose
                setattr(module, holder, forward)
        self.taken_off = {}

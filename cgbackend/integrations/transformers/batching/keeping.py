"""What an enabled model keeps between its managers."""

import collections
import contextlib
from typing import Any

import torch

from cgbackend.config import Config
from cgbackend.integrations.transformers.batching.model import configs_in
from cgbackend.integrations.transformers.batching.stepper import Stepper
from cgbackend.integrations.transformers.static_cache.memory import is_ample
from cgbackend.integrations.transformers.static_cache.stand_ins import StandIns
from cgbackend.scope import Scope, forking

KEPT_MANAGER = "_cached_continuous_batching_manager"


class Refused(Exception):
    """Its text says why our step cannot serve this model with these settings."""


class Steppers:
    """One enabled model's. Each manager borrows one, and the last that came back is kept with its traces and graphs."""

    def __init__(self, model: Any, stand_ins: StandIns, config: Config, owner: Scope) -> None:
        self.model, self.stand_ins, self.config, self.scope = model, stand_ins, config, owner
        self.lock = forking.new_lock()
        """Held for a step, since one that runs untraced changes the model's configs while it lasts."""
        self.spare: collections.deque[Stepper] = collections.deque(maxlen=1)
        """A deque needs no lock, which `__del__` could not take."""
        self.at_work: set[Stepper] = set()
        """Those of managers. The collector would clear the weak references in one that only a dead manager held."""
        self.refusal: tuple[Any, str] = None, ""
        """The last, with the outline that it was for."""

    def take(self, page_size: int) -> Stepper:
        """Raises Refused for a model that paging would get wrong."""
        outline = _outline(self.model, page_size)
        with contextlib.suppress(IndexError):
            if (stepper := self.spare.pop()).outline == outline:
                return stepper
        if self.refusal[0] != outline:
            try:
                return Stepper(self.model, self.stand_ins, self.config, self.scope, self.lock, page_size, outline)
            except torch.OutOfMemoryError:
                raise  # it says nothing of the model
            except Exception as error:  # the self-check runs the model's code in a way that it may not expect
                self.refusal = outline, str(error).removeprefix("PagedModel cannot run this model: ")
        raise Refused(self.refusal[1])

    def put(self, stepper: Stepper) -> None:
        """A small cache stays with it, so that the next call replays the same FULL graphs."""
        if stepper.cache is not None and not is_ample(stepper.cache.cache_tensor.nbytes, self.model):
            stepper.detach()
        self.at_work.discard(stepper)
        self.spare.append(stepper)

    def release_memory(self) -> None:
        with contextlib.suppress(IndexError):
            stepper = self.spare.pop()
            stepper.detach()
            self.spare.append(stepper)

    def close(self) -> None:
        """A manager that the model keeps for its next call would go on with our step."""
        if getattr(kept_manager(self.model), "steppers", None) is self:
            delattr(self.model, KEPT_MANAGER)
        self.spare.clear()


def kept_manager(model: Any) -> Any:
    """After a call with `persistent_manager=True`, every later one gets this manager, whatever its settings."""
    return vars(model).get(KEPT_MANAGER)


def _outline(model: Any, page_size: int) -> Any:
    """If this changes, the model is checked anew."""
    configs = [(id(config), repr(config.to_dict())) for config in configs_in(model)]
    return page_size, model.device, model.dtype, configs, list(map(type, model.modules()))

"""An enabled model's session: what it keeps between calls."""

import dataclasses
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary
from transformers import GenerationMixin

from cgbackend.cache_dir.contents import ReadByPath
from cgbackend.config import Config
from cgbackend.dropin.graph import backend_for
from cgbackend.integrations.transformers.batching.keeping import Steppers
from cgbackend.integrations.transformers.static_cache.exchange import LONGEST_STEP
from cgbackend.integrations.transformers.static_cache.inspection import InspectingFrontend
from cgbackend.integrations.transformers.static_cache.loans import Loans
from cgbackend.integrations.transformers.static_cache.memory import Shelf
from cgbackend.integrations.transformers.static_cache.suitability import Trials
from cgbackend.integrations.transformers.static_cache.traced_code import Steps
from cgbackend.session import Session
from cgbackend.traces.calls import TracedCalls


class Enabled(Session, ReadByPath):
    def __init__(self, model: Any, config: Config) -> None:
        super().__init__(config)
        self.model, self.steps = model, Steps(model)
        self.trials, self.shelf = Trials(model, self.steps), Shelf()
        self.can_generate = isinstance(model, GenerationMixin)
        self.loans = Loans()
        self.loops = WeakIdKeyDictionary()
        """For each cache that the caller has passed to the model, its `own_loop.Loop`."""
        self.traced = TracedCalls(model, InspectingFrontend(config), backend_for(config))
        for_drafts = dataclasses.replace(config, num_speculative_tokens=LONGEST_STEP - 1)
        self.traced_drafts = TracedCalls(model, InspectingFrontend(for_drafts), backend_for(for_drafts))
        """For steps that verify drafted tokens. Apart, since short prompts would otherwise count as such steps."""
        self.scope = self.new_scope(model)
        self.steppers = Steppers(model, self.steps.stand_ins, config, self.scope)
        self.warmed_up: list[Any] = []
        """The requests that calls of `warm_up` have covered."""
        self.is_on = True

    def release_memory(self) -> None:
        self.shelf.release()
        self.steppers.release_memory()
        self.loans.release()

    def close(self) -> None:
        self.is_on = False
        self.steps.stand_ins.hub.put_back()
        self.release_memory()
        self.steppers.close()
        self.loops.clear()
        self.traced.forget()
        self.traced_drafts.forget()

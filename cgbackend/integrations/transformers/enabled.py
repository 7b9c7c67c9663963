"""What an enabled model keeps between calls."""

import dataclasses
from typing import Any

from cgbackend import counters, scope
from cgbackend.config import Config
from cgbackend.dropin import TracedCalls
from cgbackend.integrations.transformers.static_cache.exchange import LONGEST_STEP
from cgbackend.integrations.transformers.static_cache.inspection import InspectingFrontend
from cgbackend.integrations.transformers.static_cache.memory import Shelf
from cgbackend.integrations.transformers.static_cache.suitability import Trials
from cgbackend.integrations.transformers.static_cache.traced_code import Steps


class Enabled:
    def __init__(self, model: Any, config: Config) -> None:
        self.model, self.config, self.steps = model, config, Steps(model)
        self.trials, self.shelf = Trials(model, self.steps), Shelf()
        self.traced = TracedCalls(model, InspectingFrontend(config))
        for_drafts = dataclasses.replace(config, num_speculative_tokens=LONGEST_STEP - 1)
        self.traced_drafts = TracedCalls(model, InspectingFrontend(for_drafts))
        """For steps that verify drafted tokens. Apart, since short prompts would otherwise count as such steps."""
        self.scope = scope.Scope((counters.of(model),), config.strict, config.progress)
        self.warmed_up: list[Any] = []
        """The requests that calls of `warm_up` have covered."""
        self.is_on = True

    def close(self) -> None:
        self.is_on = False
        self.shelf.release()
        self.traced.forget()
        self.traced_drafts.forget()

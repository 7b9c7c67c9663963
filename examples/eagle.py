"""An EAGLE-style draft: one decoder layer over the target's hidden states and the next tokens' embeddings."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from cgbackend import PerToken
from cgbackend.integrations.paged import PagedModel


class EagleDraft(PagedModel):
    """Shares the target's embeddings and head. Its own weights are seeded, not trained, so it seldom guesses right."""

    def __init__(
        self, target: Any, num_blocks: int, block_size: int = 16, *, multimodal: str | None = None, seed: int = 0
    ) -> None:
        config = copy.deepcopy(target.config.get_text_config())
        config.num_hidden_layers = 1
        if getattr(config, "layer_types", None):
            config.layer_types = config.layer_types[:1]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            layer = AutoModelForCausalLM.from_config(config)
            fuse = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        layer.to(target.device, target.dtype)
        layer.set_input_embeddings(target.get_input_embeddings())
        layer.set_output_embeddings(target.get_output_embeddings())
        super().__init__(layer, num_blocks, block_size, hidden_states=True, multimodal=multimodal)
        self.fuse = fuse.to(target.device, target.dtype)

    def inputs(self, max_blocks: int) -> dict[str, Any]:
        return super().inputs(max_blocks) | {"hidden": PerToken(self.fuse.weight.dtype, (self.fuse.out_features,))}

    def forward(self, **step: Any) -> Any:  # type: ignore[override]
        """Row p has the hidden state at position p, and the token at p + 1."""
        embeds = self.embed(step["input_ids"], step.get("multimodal"), step.get("multimodal_mask"))
        fused = self.fuse(torch.cat([embeds, step.pop("hidden")], -1))
        return super().forward(**step, inputs_embeds=fused)

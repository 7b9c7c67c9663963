"""A call's logits processors as one of our ops, where they are all standard ones."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from cgbackend.integrations.transformers import user_code
from cgbackend.integrations.transformers.static_cache.memory import Memory
from cgbackend.kernels import sampling
from cgbackend.kernels.choice import Rows, choose_greedily
from cgbackend.kernels.sampling import Sampling, Settings, choose_by_settings

_SETTING_OF = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.MinLengthLogitsProcessor: None,
    transformers.MinNewTokensLengthLogitsProcessor: None,
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
"""In the order in which the op applies them. A processor keeps its setting under the same name."""
_GREEDY = Settings(temperature=0.0)


def settings_of(processors: Any, do_sample: bool, prompt: Tensor) -> Settings | None:
    """None if our ops cannot do what these do."""
    kinds = list(map(type, processors))
    if not user_code.are_all(processors, *_SETTING_OF) or kinds != [kind for kind in _SETTING_OF if kind in kinds]:
        return None
    ignored = getattr(processors[0], "prompt_ignore_length", None) if processors else None
    if ignored is not None and torch.as_tensor(ignored).max() > prompt.shape[1]:
        return None  # after padded embeddings, the penalty leaves out some new tokens too
    values = {name: getattr(each, name) for each in processors if (name := _SETTING_OF[type(each)])}
    settings = Settings(**values) if do_sample else _GREEDY._replace(penalty=values.get("penalty", 1.0))
    return settings if settings == _GREEDY or sampling.can_choose(settings, prompt.device) else None


def shortest_length(processors: Any) -> int:
    """The length below which they forbid an eos token."""
    lengths = [0]
    for each in processors:
        if type(each) is transformers.MinNewTokensLengthLogitsProcessor:
            lengths.append(each.prompt_length_to_skip + each.min_new_tokens)
        elif type(each) is transformers.MinLengthLogitsProcessor:
            lengths.append(each.min_length)
    return max(lengths)


class Chooser(NamedTuple):
    """`op(logits, *state.values())` chooses each row's token. The state is at fixed addresses."""

    op: Any
    state: dict[str, Any]
    settings: Settings

    @property
    def is_random(self) -> bool:
        return self.settings.temperature > 0

    def draw_noise(self) -> None:
        """Once for each choice, before it."""
        if self.is_random:
            sampling.draw_noise(self.state["noise"])

    def recount(self, processors: Any, prompt: Tensor, new_tokens: list[Tensor]) -> None:
        """Find the tokens that have the penalty. The processor itself knows which of the prompt's count."""
        if self.settings.penalty != 1:
            seen, ids = self.state["seen"], torch.cat([prompt, *(each[:, None] for each in new_tokens)], 1)
            torch.ne(processors[0](ids, torch.ones_like(seen, dtype=torch.float32)), 1, out=seen)


def chooser_for(settings: Settings, vocabulary: int, rows: Rows, memory: Memory) -> Chooser:
    if settings == _GREEDY:
        return Chooser(choose_greedily, rows._asdict(), settings)
    shape, device = (len(rows.tokens), vocabulary), rows.tokens.device
    more = Sampling(
        seen=memory.take("seen", shape, torch.bool, device).zero_(),
        noise=memory.take("noise", shape, sampling.noise_dtype(device), device),
        settings=memory.hold("settings", torch.tensor(settings, dtype=torch.float64, device=device)),
    )
    return Chooser(choose_by_settings, rows._asdict() | more._asdict(), settings)

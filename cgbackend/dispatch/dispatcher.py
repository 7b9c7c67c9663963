"""`Batch -> Plan`, as a pure function of the configuration."""

import functools
import hashlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from cgbackend.config import DEFAULT_MODE, Config, flag
from cgbackend.config.modes import AttentionSupport, CUDAGraphMode
from cgbackend.dispatch import rules
from cgbackend.dispatch.batch import Batch, Plan
from cgbackend.dispatch.rules import FULL, NONE, PIECEWISE
from cgbackend.dispatch.sizes import decode_counts, pad_reqs, pad_tokens
from cgbackend.scope.reasons import Reason

Shape = tuple[int, int, bool, bool]
"""The part of a Batch that ranks share: num_tokens, num_reqs, uniform_decode, live_multimodal."""

_Choice = tuple[CUDAGraphMode, int, int, str, int | None]
"""mode, num_tokens, num_reqs, reason, query_len"""


class Dispatcher:
    """Chooses a mode and a padded size for each batch.

    `support` is that of the model's weakest attention op, and `dcp_capturable` says that attention
    can be captured together with its decode-context-parallel collectives.
    """

    def __init__(
        self, config: Config, support: AttentionSupport = AttentionSupport.ALWAYS, dcp_capturable: bool = False
    ) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config must be a Config, such as Config.from_options(options); got {config!r}")
        if not isinstance(support, AttentionSupport):
            names = ", ".join(AttentionSupport.__members__)
            raise TypeError(f"support must be a member of AttentionSupport ({names}); got {support!r}")
        try:
            dcp_capturable = flag("dcp_capturable", dcp_capturable)
        except ValueError as error:
            raise TypeError(*error.args) from None
        self.config = config
        self.support = support
        self.dcp_capturable = dcp_capturable
        self.mode, downgrade = rules.resolve_mode(config, support, dcp_capturable)
        self.not_ready_reason: str = Reason.RANK_NOT_READY

        self._route = rules.MODES[self.mode]
        # Where the mode gives every batch the same answer, or a downgrade took FULL away, that is the reason.
        fixed = downgrade or f"cudagraph_mode is {self.mode.name}"
        self._uniform_reason = Reason.UNIFORM if self._route.uniform is FULL else fixed
        self._other_reason = fixed if downgrade or self._route.uniform is self._route.other else None

    def full_ready(self, variant: Hashable) -> int:
        """For `agree`: which capture this rank's FULL graphs are from, or 0 for none. FULL needs one from all ranks."""
        return 1

    def dispatch(self, batch: Batch) -> Plan:
        return self._plan(batch, Reason.MULTIMODAL if batch.live_multimodal else None)

    def without_full(self, batch: Batch, reason: str) -> Plan:
        """The Plan when FULL is ruled out. A batch that would not get FULL anyway keeps its own reason."""
        return self._plan(batch, Reason.MULTIMODAL if batch.live_multimodal else reason)

    def dispatch_ranks(self, batches: Iterable[Batch]) -> list[Plan]:
        """A Plan for each rank, from every rank's Batch."""
        batches, shapes = list(batches), []
        for rank, batch in enumerate(batches):
            try:
                shapes.append(self.shape(batch))
            except ValueError as error:
                raise ValueError(f"rank {rank}: {error}") from None
        return [self.rank_plan(batch, shapes, full_ready=True) for batch in batches]

    def capture_batches(self) -> list[Batch]:
        """One Batch for each graph, filling it exactly: PIECEWISE before FULL, and the largest first.

        Mode FULL reaches PIECEWISE only where FULL is ruled out, so those batches say `live_multimodal`.
        """
        sizes, max_num_seqs = self.config.sizes, self.config.max_num_seqs
        batches = [
            Batch(size, min(size, max_num_seqs), live_multimodal=live) for live in (False, True) for size in sizes
        ]
        for query_len in sorted({1, 1 + self.config.num_speculative_tokens}):
            counts = decode_counts(sizes, query_len, max_num_seqs)
            batches += [Batch(num_reqs * query_len, num_reqs, uniform_decode=True) for num_reqs in counts]

        by_graph: dict[tuple[bool, int, int], Batch] = {}
        for plan in map(self.dispatch, batches):
            if plan.mode is not NONE:
                by_graph.setdefault((plan.mode is FULL, -plan.num_tokens, plan.query_len or 0), plan.batch)
        return [by_graph[key] for key in sorted(by_graph)]

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """All that ranks must share, as plain data. Two spellings of one size table or mode are equal here."""
        settings = self.config.shared()
        del settings["max_cudagraph_capture_size"]
        return settings | {
            "cudagraph_mode": (self.config.cudagraph_mode or DEFAULT_MODE).name,
            "cudagraph_capture_sizes": self.config.sizes,
            "support": self.support.name,
            "dcp_capturable": self.dcp_capturable,
        }

    @functools.cached_property
    def digest(self) -> bytes:
        """Eight bytes that stand for `settings`, the same in every process."""
        return hashlib.blake2b(repr(self.settings).encode(), digest_size=8).digest()

    def shape(self, batch: Batch) -> Shape:
        """Check a Batch, and return what the other ranks need of it."""
        batch.check(self.config.max_num_seqs)
        return batch.num_tokens, batch.num_reqs, batch.uniform_decode, batch.live_multimodal

    def rank_plan(self, batch: Batch, shapes: Sequence[Shape], full_ready: bool) -> Plan:
        """The Plan of the rank that holds `batch`, given the shapes of all ranks, its own included."""
        num_tokens = num_reqs = 0
        ruled_out = None if full_ready else self.not_ready_reason
        query_lens = set()  # 0 for a batch that is not uniform
        for tokens, reqs, uniform, live_multimodal in shapes:
            if tokens:
                num_tokens, num_reqs = max(num_tokens, tokens), max(num_reqs, reqs)
                query_lens.add(tokens // reqs if uniform else 0)
                if live_multimodal:
                    ruled_out = Reason.MULTIMODAL
        if not num_tokens:
            return Plan(NONE, 0, 0, Reason.IDLE, batch, None, (0,) * len(shapes))

        differ = len(query_lens) > 1
        uniform = not differ and 0 not in query_lens
        mode, num_tokens, num_reqs, reason, query_len = self._choose(num_tokens, num_reqs, uniform, ruled_out)
        if differ and reason is Reason.NOT_UNIFORM:
            reason = Reason.RANKS_DIFFER
        # An idle rank still runs the model, to join its collectives: at least one filler token and request.
        if mode is not FULL:
            num_reqs = batch.num_reqs or 1
        if mode is NONE:
            across = tuple([shape[0] or 1 for shape in shapes])
            return Plan(NONE, batch.num_tokens or 1, num_reqs, reason, batch, None, across)
        return Plan(mode, num_tokens, num_reqs, reason, batch, query_len, (num_tokens,) * len(shapes))

    def _plan(self, batch: Batch, ruled_out: str | None) -> Plan:
        batch.check(self.config.max_num_seqs)
        if not batch.num_tokens:
            return Plan(NONE, 0, 0, Reason.IDLE, batch)
        mode, num_tokens, num_reqs, reason, query_len = self._choose(
            batch.num_tokens, batch.num_reqs, batch.uniform_decode, ruled_out
        )
        return Plan(mode, num_tokens, num_reqs, reason, batch, query_len)

    def _choose(self, num_tokens: int, num_reqs: int, uniform: bool, ruled_out: str | None) -> _Choice:
        """Route a valid, busy batch, then pad it. `ruled_out` is the reason that it may not have FULL, if any."""
        config, route = self.config, self._route
        query_len = num_tokens // num_reqs
        decode = uniform and query_len <= 1 + config.num_speculative_tokens
        if decode:
            mode, reason = route.uniform, self._uniform_reason
            if query_len > 1 and self.support is AttentionSupport.UNIFORM_SINGLE_TOKEN_DECODE:
                ruled_out = Reason.SINGLE_TOKEN_ONLY
        else:
            mode, reason = route.other, self._other_reason or (Reason.LONG_QUERY if uniform else Reason.NOT_UNIFORM)

        sizes = config.sizes
        if mode is not NONE and num_tokens > sizes[-1]:
            mode, reason = NONE, Reason.OVERSIZE
        elif mode is FULL and ruled_out is not None:
            mode, reason = route.without_full, ruled_out

        if mode is NONE:
            return NONE, num_tokens, num_reqs, reason, None
        if mode is FULL and decode:
            num_reqs = pad_reqs(sizes, query_len, config.max_num_seqs, num_reqs)
            return FULL, num_reqs * query_len, num_reqs, reason, query_len
        size = pad_tokens(sizes, num_tokens)
        return mode, size, num_reqs if mode is PIECEWISE else min(size, config.max_num_seqs), reason, None

"""`strict=True`: a step that would stall or run in a weaker mode raises instead. Callers ask before any effect."""

from collections.abc import Callable

from cgbackend import scope
from cgbackend.scope import reasons, sources
from cgbackend.scope.reasons import Reason

_NO_FALL = {*reasons.EXPECTED, *reasons.CHOSEN, Reason.IDLE, Reason.COMPILER_OFF}
_ACCEPT = "Remove the cause, or choose the weaker cudagraph_mode."
_WARM_UP_FIRST = (
    "Prepare for this kind of call with warm_up() or Runner.capture(), or make it once inside "
    "`with cgbackend.warming_up():`. Another do_sample or num_beams, other outputs, inputs of another dtype and a "
    "cache that you pass in each make another kind."
)


class StrictError(RuntimeError):
    """Under `strict=True`, a step would have traced, compiled or run in a weaker mode. It has had no effect."""


def refuse_preparing(action: str, cause: Callable[[], str], error: Callable[[str], Exception] = StrictError) -> None:
    """Before tracing or compiling, which only a warm-up may do."""
    if scope.current().strict and not scope.is_warming_up():
        raise error(_message(action, cause(), "", _WARM_UP_FIRST))


def refuse_fallback(reason: str, where: str | None = None) -> None:
    """Before a step runs in a weaker mode than `cudagraph_mode` gives its batch. A warm-up may not do that either."""
    if scope.current().strict and reason not in _NO_FALL:
        where = scope.detail(reason) if where is None else where
        raise StrictError(_message("run in a weaker mode", reason, where, reasons.fix_for(reason, _ACCEPT)))


def _message(action: str, cause: str, where: str, fix: str) -> str:
    parts = {"Cause": cause, "Where": where, "Called at": sources.calling_line(), "Fix": fix}
    lines = "".join(f"\n  {label}: {text}" for label, text in parts.items() if text)
    return f"this step would {action}, which strict=True forbids.{lines}"

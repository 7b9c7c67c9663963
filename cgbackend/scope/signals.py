"""Let an error from a signal's handler, such as a timeout, through code that catches every Exception.

Tracing, compiling and capturing take any Exception for a failure of their own, and go on without. So does torch.
"""

import functools
import signal
import threading
import traceback
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _OnItsWay(BaseException):
    """Unwinds the stack in place of the handler's error, as a KeyboardInterrupt would."""


def passing_on_errors(function: Callable[P, T]) -> Callable[P, T]:
    """For slow functions only: it looks at the handler of every signal."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        if threading.current_thread() is not threading.main_thread():  # handlers run in no other
            return function(*args, **kwargs)
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        own = {n: each for n, each in handlers.items() if callable(each) and each is not signal.default_int_handler}
        errors: list[Exception] = []
        is_running = True

        def stand_in(number: Any, frame: Any) -> None:
            try:
                own[number](number, frame)
            except Exception as error:
                errors.append(error)
                if is_running:
                    raise _OnItsWay from None

        try:
            try:
                for number in own:
                    signal.signal(number, stand_in)
                return function(*args, **kwargs)
            finally:
                is_running = False
        finally:
            is_running = False
            for number, handler in own.items():
                if signal.getsignal(number) is stand_in:
                    signal.signal(number, handler)
            if errors:
                raise errors[0] from None

    return wrapper


def is_from_handler(error: BaseException) -> bool:
    """For an `except` in code that must be fast, and calls none that would swallow the error first.

    Python calls a handler with the frame that it interrupts. No other function gets its caller's frame that way.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(map(_is_handler, frames[1:]))


def _is_handler(frame: types.FrameType) -> bool:
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]  # as in `lambda *_: ...`
    return frame.f_back is not None and any(value is frame.f_back for value in values)

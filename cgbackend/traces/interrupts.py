"""Tell an error that a signal handler raised from an error of the code that it interrupted."""

import traceback
import types


def is_from_signal_handler(error: BaseException) -> bool:
    """Python calls a handler with the frame that it interrupts. No other function gets its caller's frame that way."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(map(_is_handler, frames[1:]))


def _is_handler(frame: types.FrameType) -> bool:
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value]  # as in `lambda *_: ...`
    return frame.f_back is not None and any(value is frame.f_back for value in values)

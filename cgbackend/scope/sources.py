"""Source lines for messages. They point into the user's code wherever it has a part."""

import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Sequence

import torch

Frame = tuple[str, int]
"""A file and a line in it."""

_OURS_AND_TORCH = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_BETWEEN_CALLER_AND_US = {"cgbackend", "torch", "transformers", "peft", *sys.stdlib_module_names}


def model_line(frames: Sequence[Frame]) -> str:
    """For the frames of a traced op, outermost first. Empty if all are torch's or ours."""
    frames = [frame for frame in frames if not frame[0].startswith(_OURS_AND_TORCH)]
    if not frames:
        return ""
    users = [frame for frame in frames if not (_INSTALLED.match(frame[0]) or frame[0].startswith(_STANDARD_LIBRARY))]
    if users and users[-1] != frames[-1]:
        return f"{_text(frames[-1])}, called from {_text(users[-1])}"
    return _text(frames[-1])


def calling_line() -> str:
    """The line of the user's that made the call which is running."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _BETWEEN_CALLER_AND_US:
            return _text((frame.f_code.co_filename, line))
    return ""


def _text(frame: Frame) -> str:
    return f"{_INSTALLED.sub('', frame[0]).removeprefix(os.getcwd() + os.sep)}:{frame[1]}"

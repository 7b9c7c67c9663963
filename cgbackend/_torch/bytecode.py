"""One name for an instruction that releases of Python spell differently."""

from typing import Any

_NAMES = {("CALL_INTRINSIC_1", 6): "LIST_TO_TUPLE", ("BINARY_OP", 26): "BINARY_SUBSCR"}
"""By the name and the argument."""


def name_of(instruction: Any) -> str:
    """As in Python 3.11, where later releases have made it a case of a more general instruction."""
    return _NAMES.get((instruction.opname, instruction.arg), instruction.opname)

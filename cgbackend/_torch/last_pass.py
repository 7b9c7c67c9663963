"""The pass that we add after Inductor's own.

Importing this module imports Inductor, so it is imported only when something is compiled.
"""

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from cgbackend._torch import aliasing, bad_values, cpp_source

_SHAPING_THE_CODE = (__file__, aliasing.__file__, bad_values.__file__, cpp_source.__file__)


class LastPass(CustomGraphPass):
    """`storages` has a number for each output. Outputs with the same number share memory in eager code."""

    def __init__(self, storages: Sequence[int]) -> None:
        self.storages = tuple(storages)
        theirs: Any = config.post_grad_custom_post_pass or []
        self.user_passes = list(theirs) if isinstance(theirs, list | tuple) else [theirs]

    def uuid(self) -> Any:
        """A part of the key in Inductor's caches. None turns them off, as a pass without a uuid must."""
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.user_passes]
        if None in theirs:
            return None
        return get_hash_for_files(_SHAPING_THE_CODE), self.storages, *theirs

    def __call__(self, graph: fx.Graph) -> None:
        for user_pass in self.user_passes:
            user_pass(graph)
        # Otherwise it is a formula inside a kernel, such as flex attention's mask.
        if isinstance(graph.output_node().args[0], list | tuple):
            aliasing.keep_copies(graph, self.storages)
            bad_values.leave_divisions_to_aten(graph)

"""Trace a model's equal layers at the cost of two, whatever its depth.

A *block* is one call of a member of a ModuleList or a Sequential. Dynamo traces the first two of a kind. A later one
that would be traced in the same way is not: it gets a copy of the second one's nodes, attribute writes and checks, with
its own objects in place of that block's. So the trace is the one that Dynamo would have made.

| File | Job |
|---|---|
| `interception` | the hooks in Dynamo, and the choice between tracing and copying |
| `recording` | what tracing a block has read and changed |
| `likeness` | whether two calls are the same but for their own objects and numbers |
| `copying` | whether a recording holds for another call, and the copy |
"""

from cgbackend._torch.blocks.copying import copy_origin
from cgbackend._torch.blocks.interception import Blocks

__all__ = ["Blocks", "copy_origin"]

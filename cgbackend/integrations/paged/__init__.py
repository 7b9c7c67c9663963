"""Run an unmodified transformers decoder on flat token batches and a paged KV cache."""

from cgbackend import releases

with releases.requiring("transformers"):
    from cgbackend.integrations.paged.model import PagedModel

__all__ = ["PagedModel"]

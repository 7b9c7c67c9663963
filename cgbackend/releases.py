"""One error for a release of torch or transformers that we cannot work with, before anything is patched."""

import contextlib
import importlib
import re
from collections.abc import Iterator

OLDEST = {"torch": "2.11", "transformers": "5.17"}
OLDEST_FOR_BATCHING = "5.27"
"""Of transformers, for continuous batching and the server. Earlier releases keep their paged cache in other ways."""
NEWEST_TESTED = {"torch": "2.14", "transformers": "5.27"}


@contextlib.contextmanager
def requiring(library: str) -> Iterator[None]:
    """Around code that imports or looks up the library's private names."""
    needed = f"cgbackend needs {library} {OLDEST[library]} or later"
    try:
        found = importlib.import_module(library).__version__
    except ModuleNotFoundError as error:
        raise ImportError(f"{needed}, and it cannot be imported: {error}") from None
    if _numbers(found) < _numbers(OLDEST[library]):
        raise ImportError(f"{needed}, and found {found}. Upgrade it")
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{library} {found} lacks an API that cgbackend uses: {error}. "
            f"Install a release from {OLDEST[library]} to {NEWEST_TESTED[library]}, or a newer cgbackend"
        ) from error


def is_at_least(library: str, release: str) -> bool:
    return _numbers(importlib.import_module(library).__version__) >= _numbers(release)


def _numbers(version: str) -> list[int]:
    """A nightly or a release candidate counts as its release."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]

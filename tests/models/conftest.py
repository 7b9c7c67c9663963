import pytest

from tests.models.untraced import without_traces


@pytest.fixture
def untraced():
    with without_traces():
        yield

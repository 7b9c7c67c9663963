import pytest


@pytest.fixture
def triton_form(device, request):
    """Whether the ops reach Triton on this device."""
    return device.type == "cuda" or request.config.pluginmanager.has_plugin("tests.kernels.interpreter")

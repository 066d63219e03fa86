import pytest

from kimi_kernels import reference


@pytest.fixture(params=["torch", "triton"])
def ops(request):
    return reference if request.param == "torch" else request.getfixturevalue("triton_ops")

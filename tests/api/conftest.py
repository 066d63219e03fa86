import pytest

from tests.support.server import MINI_KIMI, run_server


@pytest.fixture(scope="session")
def server():
    pytest.importorskip("fastapi")
    with run_server(MINI_KIMI, "--kernels", "torch", "--served-model-name", "mini", "alias") as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="session")
def client(server):
    with server.client() as opened:
        yield opened

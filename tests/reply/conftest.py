import pytest

from tests.prompt.conftest import kimi_tokenizer  # noqa: F401
from tests.support.replies import write_qwen_like


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return write_qwen_like(tmp_path_factory.mktemp("qwen"))

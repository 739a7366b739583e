import pytest
from support.in_process_service import InProcessService


@pytest.fixture
def service():
    with InProcessService() as opened:
        yield opened

import pytest

from tests.runtime.devices import KINDS, open_device


@pytest.fixture(params=KINDS, ids="-".join)
def device(request):
    with open_device(*request.param) as opened:
        yield opened

import fewbits as fb
import pytest
from fewbits import _loader
from places import CPU_PLACES


@pytest.fixture(params=[place.backend for place in CPU_PLACES])
def cpu(request):
    """The backend of each instruction set that can run here."""
    with _loader.override(request.param):
        yield _loader.backend_for("cpu")
    fb.set_num_threads(0)

import pytest
from fewbits._cli import main


@pytest.fixture
def run(capsys):
    """Returns what the command printed. With `fails`, it must fail with that in its message."""

    def run(*arguments, fails=None):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert status == (1 if fails else 0), err
        assert (fails or "") in err
        return out

    return run

"""fewbits.compat.install() and `fewbits run`, each in a process of its own."""

import os
import py_compile
import sys
import zipapp

import pytest
from children import run

REPORT = """
import importlib.metadata, importlib.util, sys
print(importlib.util.find_spec("bitsandbytes").origin, importlib.metadata.version("bitsandbytes"))
"""
STANDING_IN = "fewbits.compat 0.50.2\n"
HIDE = "import sys; sys.modules['bitsandbytes'] = None\n"


def python(*arguments, cwd=None):
    folders = filter(None, os.getenv("PYTHONPATH", "").split(os.pathsep))
    return run(*arguments, folder=cwd, PYTHONPATH=os.pathsep.join(map(os.path.abspath, folders)))


def test_install_imports_no_framework_and_may_be_repeated():
    program = "import fewbits.compat as c; c.install(); c.install()" + REPORT
    assert python("-c", program + "print('torch' in sys.modules)").stdout == STANDING_IN + "False\n"


@pytest.mark.parametrize(
    "early", ["bitsandbytes", "peft", "transformers.integrations.bitsandbytes"]
)
def test_install_says_when_it_is_too_late(early):
    program = f"{HIDE}sys.modules[{early!r}] = sys; import fewbits.compat as c; c.install()"
    assert f"too late: {early} is already imported" in python("-c", program).stderr


def test_install_after_transformers_found_none(transformers):
    program = f"""{HIDE}
from transformers.utils import is_bitsandbytes_available as available
assert not available()
import fewbits.compat
fewbits.compat.install()
from bitsandbytes.nn.modules import Params4bit
from bitsandbytes.optim.adamw import AdamW8bit
import bitsandbytes.nn.parametrize, pickle
print(available(), Params4bit.__module__, pickle.loads(pickle.dumps(AdamW8bit)) is AdamW8bit)
"""
    done = python("-c", program)
    assert done.stdout == "True fewbits.torch True\n", done.stderr


def test_an_older_transformers_is_named(transformers):
    program = "import transformers as t; t.__version__ = '4.57.6'; import fewbits.hf"
    assert "needs transformers 5.20 or later, but this is 4.57.6" in python("-c", program).stderr


@pytest.mark.parametrize("program", [["a b/script.py"], ["-m", "a b.script"]])
def test_run_behaves_as_python_does(tmp_path, program):
    (tmp_path / "a b").mkdir()
    script = REPORT + "print(__name__, sys.argv[1:], sys.path[0], __file__); sys.exit(3)"
    (tmp_path / "a b" / "script.py").write_text(script)
    arguments = [*program, "--help", "-m", "--", "$x y"]
    done = python("-m", "fewbits", "run", *arguments, cwd=tmp_path)
    (tmp_path / "a b" / "script.py").write_text(script.replace(REPORT, "import sys\n"))
    assert done.stdout == STANDING_IN + python(*arguments, cwd=tmp_path).stdout
    assert done.returncode == 3


LATE = """
import atexit, pickle, sys
class Model:
    size: int
print(sys.argv, sys.path[:2], __file__, __package__, __spec__ and __spec__.name)
print(type(__loader__), type(__builtins__), sorted(set(globals()) - {"__annotations__"}))
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Model()))), sys.argv))
"""


@pytest.mark.parametrize("program", ["app/__main__.py", "app", "app.pyz", "app.pyc", "-m app"])
def test_run_leaves_main_as_python_does(tmp_path, program):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text(LATE)
    zipapp.create_archive(tmp_path / "app")
    py_compile.compile(tmp_path / "app" / "__main__.py", tmp_path / "app.pyc")
    done = python("-m", "fewbits", "run", *program.split(), "x", cwd=tmp_path)
    assert "<class '__main__.Model'>" in done.stdout, done.stderr
    assert done.stdout == python(*program.split(), "x", cwd=tmp_path).stdout


@pytest.mark.skipif(os.name != "posix", reason="writes a console script")
def test_run_takes_a_command(tmp_path, monkeypatch):
    for folder in ("bin", "train"):  # a checkout may have the command's name
        (tmp_path / folder).mkdir()
    script = tmp_path / "bin" / "train"
    script.write_text(f"#!{sys.executable}{REPORT}print(sys.argv[1:]); sys.exit(3)")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)
    done = python("-m", "fewbits", "run", "train", "-m", "$x y", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (3, STANDING_IN + "['-m', '$x y']\n")
    script.write_text("#!/no/such/python")
    assert "cannot start" in python("-m", "fewbits", "run", "train", cwd=tmp_path).stderr


def test_run_reaches_child_processes_and_keeps_their_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {REPORT!r}])"
    (tmp_path / "script.py").write_text(child)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    lines = python("-m", "fewbits", "run", tmp_path / "script.py").stdout.splitlines(True)
    assert sorted(lines) == [STANDING_IN, "theirs\n", "theirs\n"]


def test_run_errors(tmp_path):
    assert "name a script" in python("-m", "fewbits", "run").stderr
    missing = python("-m", "fewbits", "run", "missing.py", cwd=tmp_path)
    assert (missing.returncode, missing.stderr) == (
        2,
        "fewbits run: there is no file 'missing.py', and no such command on the PATH\n",
    )
    (tmp_path / "script.py").write_text("raise ValueError('mine')")
    failed = python("-m", "fewbits", "run", "script.py", cwd=tmp_path)
    assert failed.returncode == 1
    assert 'script.py", line 1' in failed.stderr

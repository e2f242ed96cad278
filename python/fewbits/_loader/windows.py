"""Finds the SYCL runtime on Windows, which gives a loaded DLL to whatever asks for its name."""

from __future__ import annotations

import ctypes
import os
import sys
import threading

from fewbits._errors import BackendError

_MAJORS = range(5, 30)  # the runtime is sycl8.dll, sycl9.dll and so on

_lock = threading.Lock()


def _folders() -> list[str]:
    """Where to look, in order: pip's wheels, conda, oneAPI's variable, PATH."""
    prefixes = (sys.prefix, os.environ.get("CONDA_PREFIX", ""))
    found = [
        *(os.path.join(prefix, "Library", "bin") for prefix in prefixes),
        os.path.join(os.environ.get("CMPLR_ROOT", ""), "bin"),
        *os.environ.get("PATH", "").split(os.pathsep),
    ]
    return list(filter(os.path.isabs, found))


if sys.platform == "win32":

    def load_sycl(*majors: int) -> int:
        """Makes sure that one of these major versions is in the process, and returns which."""
        wanted = " or ".join(f"sycl{major}.dll" for major in majors)
        find_loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        find_loaded.restype = ctypes.c_void_p
        with _lock:
            if present := [major for major in _MAJORS if find_loaded(f"sycl{major}.dll")]:
                for major in present:
                    if major in majors:
                        return major
                raise BackendError(
                    f"it needs {wanted}, but this process already uses another SYCL runtime "
                    f"(sycl{present[0]}.dll)"
                )
            problems = []
            for folder in _folders():
                for major in majors:
                    path = os.path.join(folder, f"sycl{major}.dll")
                    if not os.path.isfile(path):
                        continue
                    try:
                        ctypes.CDLL(path)
                    except OSError as error:
                        problems.append(f"{path} does not load: {error}")
                        continue
                    os.add_dll_directory(folder)  # Intel's other libraries lie beside it
                    return major
        why = "; ".join(problems) or "looked in pip's wheels, conda, CMPLR_ROOT, PATH"
        raise BackendError(f"there is no SYCL runtime {wanted} ({why})")

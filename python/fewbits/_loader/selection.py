"""Chooses the backend of each device, within what FEWBITS_BACKEND allows."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from fewbits import _devices
from fewbits._errors import BackendError
from fewbits._loader import candidates
from fewbits._loader.library import Backend

MAX_THREADS = 1024

_CPU_TARGETS = ("scalar", "avx2", "avx512", "amx", "neon")
_ENTRY = re.compile(
    rf"cpu(-({'|'.join(_CPU_TARGETS)}))?|({'|'.join(_devices.GPU_FAMILIES)})([0-9]+(\.[0-9]+)?)?"
)


class _State:
    setting: str | None = None  # FEWBITS_BACKEND, once read
    threads_are_set = False
    # Replaced by any change that makes cached plans stale, so that one `is` tests them.
    epoch = object()

    def __init__(self) -> None:
        self.chosen: dict[str, Backend] = {}


state = _State()


def backend_for(device: str) -> Backend:
    """Where work on this device's arrays runs. For "cpu" that may be a GPU: see `.device`."""
    try:
        return state.chosen[device]
    except KeyError:
        return state.chosen.setdefault(device, _choose(device))


@contextlib.contextmanager
def override(setting: str) -> Iterator[None]:
    """Acts, for the whole process, as if FEWBITS_BACKEND had this value."""
    before = state.setting, state.chosen
    state.setting, state.chosen, state.epoch = setting, {}, object()
    try:
        yield
    finally:
        state.setting, state.chosen = before
        state.epoch = object()


def _setting() -> str:
    if state.setting is None:
        state.setting = os.environ.get("FEWBITS_BACKEND", "")
    return state.setting


def _entries() -> list[str]:
    entries = [entry for entry in "".join(_setting().lower().split()).split(",") if entry]
    for entry in entries:
        if entry != "auto" and not _ENTRY.fullmatch(entry):
            raise _refusal(f"FEWBITS_BACKEND names {entry!r}, which is not a backend")
    return [] if "auto" in entries else entries


def _family_of(entry: str) -> str:
    return re.split(r"[^a-z]", entry)[0]


def _allows(entry: str, name: str) -> bool:
    return entry in (name, _family_of(name), name.partition(".")[0])


def _refusal(problem: str) -> BackendError:
    usable = [candidate.name for candidate in candidates.everything() if candidate.backend]
    advice = f"These can run here: {', '.join(usable)}" if usable else "No backend can run here"
    return BackendError(f"{problem}. {advice}. `fewbits info` has the details.")


def _choose(device: str) -> Backend:
    entries = _entries()
    family = _devices.family(device)
    allowed = [entry for entry in entries if _family_of(entry) == family]
    if entries and not allowed:
        if device != _devices.CPU:
            raise _refusal(
                f"an array is on {device}, but FEWBITS_BACKEND={_setting()!r} allows no {family} "
                f"backend: add {family} to it, or move the array"
            )
        allowed = entries[:1]
        device = f"{_family_of(entries[0])}:0"

    reasons = []
    for candidate in candidates.for_device(device):
        is_whole_family = candidate.name == _devices.family(device)
        if is_whole_family or not allowed or any(_allows(e, candidate.name) for e in allowed):
            if candidate.backend:
                if device == _devices.CPU:
                    _apply_thread_setting(candidate.backend)
                return candidate.backend
            reasons.append(f"{candidate.name}: {candidate.reason}")
    why = "; ".join(reasons) or "this installation does not have it"
    if allowed:
        raise _refusal(f"FEWBITS_BACKEND asks for {', '.join(allowed)}, which cannot run ({why})")
    raise _refusal(f"no backend can run on {device} ({why})")


def _apply_thread_setting(backend: Backend) -> None:
    if state.threads_are_set:
        return
    text = os.environ.get("FEWBITS_NUM_THREADS", "").strip().lower()
    if text in ("", "auto"):
        text = "0"
    if not re.fullmatch("[0-9]{1,4}", text) or int(text) > MAX_THREADS:
        raise BackendError(
            f"FEWBITS_NUM_THREADS is {text!r} but must be a number from 1 to {MAX_THREADS}, or auto"
        )
    backend.check(backend.lib.fb_set_num_threads(int(text)))
    state.threads_are_set = True

"""Optimizers with 8-bit or 32-bit state, over lists of arrays of any library."""

from fewbits.optim._state import State, init, step

__all__ = ["State", "init", "step"]

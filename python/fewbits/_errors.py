"""The package's own exceptions. Wrong arguments raise TypeError or ValueError instead."""


class FewbitsError(Exception):
    """The base of every error that fewbits defines."""

    __module__ = "fewbits"


class BackendError(FewbitsError):
    """No library can do the work, or the one that tried failed."""

    __module__ = "fewbits"


class FormatError(FewbitsError):
    """Stored data is incomplete, inconsistent or of an unknown kind."""

    __module__ = "fewbits"


class OutOfMemoryError(BackendError, MemoryError):
    """A library ran out of host or device memory. It can still be used afterwards."""


class OutOfRangeError(IndexError, ValueError):
    """An index or offset that points outside its array."""

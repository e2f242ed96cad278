"""The package's own exceptions. Wrong arguments raise TypeError or ValueError instead."""


def printable(text: str) -> str:
    """Text that may come from a file, with whatever could steer a terminal escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


class FewbitsError(Exception):
    """The base of every error that fewbits defines."""

    __module__ = "fewbits"


class BackendError(FewbitsError):
    """No library can do the work, or the one that tried failed."""

    __module__ = "fewbits"


class FormatError(FewbitsError):
    """Stored data is incomplete, inconsistent or of an unknown kind."""

    __module__ = "fewbits"

    def __str__(self) -> str:
        return printable(super().__str__())


class UnsupportedError(FormatError):
    """Stored data may well be sound, but is of a kind that fewbits does not read."""


class OutOfMemoryError(BackendError, MemoryError):
    """A library ran out of host or device memory. It can still be used afterwards."""


class OutOfRangeError(IndexError, ValueError):
    """An index or offset that points outside its array."""

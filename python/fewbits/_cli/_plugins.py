"""Turns the modules of a package into subcommands, so that a new one is a single new file."""

from __future__ import annotations

import argparse
import importlib
import pkgutil


def add_subcommands(
    parser: argparse.ArgumentParser, package: str, kind: str, *, required: bool = True
) -> list[argparse.ArgumentParser]:
    """The chosen one's name and module become the options `kind` and `kind`_module."""
    choices = parser.add_subparsers(dest=kind, required=required, metavar=kind.upper())
    parsers = []
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{package}.{found.name}")
            text = module.__doc__ or ""
            child = choices.add_parser(found.name, help=text.partition("\n")[0], description=text)
            child.set_defaults(**{f"{kind}_module": module})
            module.add_arguments(child)
            parsers.append(child)
    return parsers

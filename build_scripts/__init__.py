"""Builds the release wheels: see docs/wheels.md. Needs Python 3.11."""

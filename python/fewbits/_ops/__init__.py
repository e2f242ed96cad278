"""The functional API: argument checks, then native calls."""

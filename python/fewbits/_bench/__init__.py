"""The machinery of `fewbits bench`. docs/performance.md describes the method."""

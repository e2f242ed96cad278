"""One module per suite of `fewbits bench`.

Its docstring is its help. It has `add_arguments(parser)` and `run(options, harness)`, which yields
a Result per row of the table. It imports no framework at the top: the harness has those installed.
"""

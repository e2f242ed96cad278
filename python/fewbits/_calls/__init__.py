"""Native calls, one module per family. Only these modules and the loader touch cffi.

Each function takes a Backend and addresses that have already been checked.
"""

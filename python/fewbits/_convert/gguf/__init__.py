"""Quantizing a model into one GGUF file. It needs transformers, which says what the model is.

text_model    the model's keys, and where in the file each of its parameters goes
conversion    which type each gets, and writing them
"""

"""Trellis codes are cut and joined where their rotations allow, and refused elsewhere."""

import pickle

import fewbits as fb
import numpy as np
import pytest
from fewbits._formats.catalog import TRELLIS
from format_cases import random_weight
from reference import assert_same_bits

SPEC = TRELLIS.variant(rate=2.5, block_rows=32, blocksize=64)


def test_matrices_join_as_sections_and_come_apart():
    pieces = [random_weight(SPEC, (70, 100), seed=seed) for seed in range(3)]
    joined = fb.concatenate([fb.concatenate(pieces[:2]), pieces[2]])
    values = np.concatenate([*map(fb.dequantize, pieces)])
    assert joined.nbytes == sum(q.nbytes for q in pieces)
    for start, stop in (0, 210), (70, 210), (70, 140), (102, 107), (32, 70), (204, 210):
        assert_same_bits(fb.dequantize(joined[start:stop]), values[start:stop])
    assert_same_bits(fb.dequantize(pickle.loads(pickle.dumps(joined))), values)


def test_stacks():
    q = random_weight("trellis_halves", (3, 70, 100))
    values = fb.dequantize(q)
    assert_same_bits(fb.dequantize(q[1]), values[1])
    assert_same_bits(fb.dequantize(fb.concatenate([q[2:], q[:2]])), values[[2, 0, 1]])


def test_what_would_split_a_block_is_refused():
    q = random_weight(SPEC.variant(sections=2), (140, 64))
    for index in slice(1, 9), slice(32, 140), slice(0, 100):
        with pytest.raises(ValueError, match="multiple of 32"):
            q[index]
    with pytest.raises(ValueError, match="need a matrix"):
        q[0]
    with pytest.raises(ValueError, match="one height"):
        fb.concatenate([q, q[:32]])
    with pytest.raises(ValueError, match="rate"):
        fb.concatenate([q, random_weight(SPEC.variant(rate=3), (70, 64))])

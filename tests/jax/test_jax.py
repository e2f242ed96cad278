"""The functional API on JAX arrays, on JAX's default device."""

import pathlib
import shutil
import subprocess

import fewbits as fb
import numpy as np
import product_cases
import pytest
import reference
from fewbits import _arrays, _loader
from places import ALSO_ON_GPU
from product_cases import Case
from reference import assert_same_bits

pytestmark = ALSO_ON_GPU

X = reference.gaussian((4, 3, 128), seed=5)
W = reference.varied((96, 128))


@pytest.fixture(scope="module")
def jnp(jax):
    return jax.numpy


@pytest.fixture(scope="module")
def q(jnp):
    return fb.quantize(jnp.asarray(W), nested=True)


@pytest.fixture(scope="module")
def decoded(q):
    return np.float64(fb.dequantize(q))


def assert_near(found, expected):
    assert found.shape == expected.shape
    assert reference.relative_error(found, expected) < reference.TOLERANCE["float32"]


@pytest.mark.parametrize(
    ("format", "dtype", "options"),
    [
        ("nf4", "bfloat16", {"nested": True}),
        ("fp4", "float32", {"blocksize": 32}),
        ("dynamic8", "float32", {"table": np.linspace(-1, 1, 256)}),
        ("int8", "float16", {}),
    ],
)
def test_codec_gives_numpys_bytes(jax, jnp, format, dtype, options):
    w = W.astype(dtype)
    expected = fb.quantize(w, format, **options)
    eager = fb.quantize(jnp.asarray(w), format, **options)
    traced = jax.jit(lambda w: fb.quantize(w, format, check_finite=False, **options))(w)
    for q in (eager, traced):
        assert isinstance(q.codes, jax.Array)
        for key, array in expected.to_dict("w").items():
            assert_same_bits(q.to_dict("w")[key], array)
    decoded, indices = fb.dequantize(expected), np.int32([[5, 0], [95, 5]])
    assert_same_bits(fb.dequantize(eager), decoded)
    assert_same_bits(jax.jit(fb.dequantize)(expected), decoded)
    assert_same_bits(fb.embedding(indices.tolist(), eager), decoded[indices])
    assert_same_bits(jax.vmap(fb.embedding, (0, None))(indices, eager), decoded[indices])


@pytest.mark.parametrize(
    "case",
    [
        Case(1, 256, 4096, "bfloat16", bias="float32", nested=True),
        Case(70, 192, 256, "float16", backward=True),
        Case(70, 192, 256, "float32", experts=3, exact=True),
        Case(70, 192, 256, "float16", "int8", threshold=3.5),
    ],
    ids=["linear", "matmul", "grouped", "int8"],
)
def test_products(jax, jnp, case):
    given = product_cases.problem(case)
    held = fb.QuantizedTensor.from_dict(given.stored, "w")
    operands = jax.tree.map(jnp.asarray, (given.x, held, given.bias, given.offsets))
    y = product_cases.run(case, *operands)
    assert isinstance(y, jax.Array)
    product_cases.assert_close(case, np.asarray(y), "int8_many" if case.threshold else "")
    assert_same_bits(jax.jit(lambda *arrays: product_cases.run(case, *arrays))(*operands), y)
    assert_same_bits(product_cases.run(case, operands[0], held, given.bias, given.offsets), y)


def test_gradients(jax, jnp, q, decoded):
    def loss(x, bias, q):
        return (fb.linear(x, q, bias) ** 2).sum() / 2

    bias = reference.gaussian(96)
    y = X @ decoded.T + bias
    for_x, for_bias = jax.jit(jax.grad(loss, (0, 1)))(X, bias, q)
    assert_near(for_x, y @ decoded)
    assert_near(for_bias, y.sum((0, 1)))
    assert_near(jax.vmap(jax.grad(loss), (0, None, None))(X, bias, q), y @ decoded)
    batched = jax.grad(lambda x: jax.vmap(loss, (0, None, None))(x, bias, q).sum())
    assert_near(batched(jnp.asarray(X)), y @ decoded)
    second = jax.grad(lambda x: jax.grad(loss)(x, bias, q).sum())(jnp.asarray(X[0]))
    assert_near(second, np.ones((3, 128)) @ decoded.T @ decoded)


def test_grouped_gradient(jax, jnp):
    experts, offsets = fb.quantize(jnp.asarray(W.reshape(3, 32, 128))), np.int32([1, 5, 5, 11])
    found = jax.grad(lambda x: fb.grouped_linear(x, experts, offsets).sum())(X.reshape(12, 128))
    w = fb.dequantize(experts)
    assert_near(found, reference.product(np.ones((12, 32)), w, backward=True, offsets=offsets))


def test_vmap_over_x_is_one_call(jax, q, decoded):
    batched = jax.jit(jax.vmap(fb.linear, (1, None), 1))
    assert_near(batched(X, q), X @ decoded.T)
    text = batched.lower(X, q).as_text()
    assert text.count("custom_call @fewbits") == 1
    assert "while" not in text


def test_vmap_and_scan_over_weights(jax):
    stack = reference.varied((4, 128, 128)) / 8
    weights = jax.vmap(lambda w: fb.quantize(w, check_finite=False))(stack)
    decoded = np.float64([fb.dequantize(fb.quantize(w)) for w in stack])
    assert_near(jax.vmap(fb.linear)(X, weights), X @ decoded.swapaxes(1, 2))
    y, _ = jax.lax.scan(lambda x, q: (fb.linear(x, q, exact=True), None), X[0], weights)
    assert_near(y, X[0] @ np.linalg.multi_dot(list(decoded.swapaxes(1, 2))))


def test_a_long_chain_of_calls(jax, jnp, q):
    """On a GPU, XLA makes a CUDA graph of this."""

    def chain(x, q):
        for _ in range(6):
            x = fb.matmul(fb.linear(x, q), q) / 64
        return x

    compiled = jax.jit(chain)
    for x in X:
        assert_near(compiled(x, q), np.float64(chain(jnp.asarray(x), q)))


def test_refusals(jax, jnp, q):
    x = jnp.asarray(X)
    with pytest.raises(ValueError, match="w holds NaN"):
        fb.quantize(x.at[0, 0, 0].set(np.nan))
    with pytest.raises(ValueError, match="pass check_finite=False"):
        jax.jit(fb.quantize)(x)
    with pytest.raises(TypeError, match="no `out`"):
        fb.linear(x, q, out=x)
    with pytest.raises(ValueError, match="out is read-only"):
        fb.dequantize(q, out=jnp.asarray(W))
    with pytest.raises(ValueError, match="x has 64 columns"):
        jax.jit(fb.linear)(x[..., :64], q)
    with pytest.raises(TypeError, match="x is int32"):
        fb.linear(x.astype(int), q)
    with pytest.raises(ValueError, match=r"params\[0\] is read-only"):
        fb.optim.step(fb.optim.init("adam", [x]), [x], [x])
    assert np.isnan(jax.jit(fb.embedding)(np.int32([96, -1]), q)).all()


def test_swapped_leaves_are_refused(jax, jnp, q):
    for x, held in ((jnp.asarray(X), q), (X, jax.device_get(q))):
        for spoil in (lambda leaf: leaf[:1], lambda leaf: leaf.astype("float16")):
            with pytest.raises((TypeError, ValueError), match="the weight's codes"):
                fb.linear(x, jax.tree.map(spoil, held))
    assert "nf4" in repr(jax.eval_shape(lambda q: q, q))


def test_a_deleted_weight_is_refused(jax):
    q = fb.quantize(jax.device_put(W, jax.devices("cpu")[0]))
    assert_same_bits(fb.linear(X, q), fb.linear(X, fb.quantize(W)))
    q.codes.delete()
    with pytest.raises(ValueError, match="deleted"):
        fb.linear(X, q)


def test_the_backend_setting_is_honoured(jax):
    x, q = jax.device_put((X, fb.quantize(W)), jax.devices("cpu")[0])
    for backend in fb.backends():
        if backend.available and backend.name.startswith("cpu"):
            with _loader.override(backend.name):
                assert_same_bits(fb.linear(x, q), fb.linear(X, jax.device_get(q)))


def test_files_and_int8_primitives(jax, jnp, q, tmp_path):
    fb.save(tmp_path / "a", {"w": q, "x": jnp.asarray(X, "bfloat16")})
    loaded = fb.load(tmp_path / "a", device=q.device, like=q.codes)
    assert isinstance(loaded["x"], jax.Array)
    assert_same_bits(fb.dequantize(loaded["w"]), fb.dequantize(q))
    for found, expected in zip(
        fb.int8.quantize_rows(jnp.asarray(W)), fb.int8.quantize_rows(W), strict=True
    ):
        assert isinstance(found, jax.Array)
        assert_same_bits(found, expected)


@pytest.mark.parametrize(("name", "bits"), [("adamw", 8), ("ademamix", 8), ("lamb", 32)])
def test_optax_follows_the_functional_optimizer(jax, jnp, need, name, bits):
    optax = need("optax")
    schedule = optax.linear_schedule(1e-2, 1e-3, 5)
    transformation = fb.jax.optimizer(name, schedule, bits=bits, weight_decay=0.1)
    params = {"a": jnp.asarray(W), "b": jnp.asarray(X[0, 0, :7])}
    state = transformation.init(params)
    device = _arrays.accept("", params["a"])[0].device(params["a"])
    plain = [fb.to_device(np.array(array), device) for array in params.values()]
    plain_state = fb.optim.init(name, plain, bits=bits)

    @jax.jit
    def step(params, state, gradients):
        updates, state = transformation.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    for index in range(5):
        gradients = {key: reference.gaussian(p.shape, seed=index) for key, p in params.items()}
        params, state = step(params, state, gradients)
        moved = [fb.to_device(gradient, device) for gradient in gradients.values()]
        fb.optim.step(plain_state, plain, moved, lr=float(schedule(index)), weight_decay=0.1)
    for found, expected in zip(params.values(), plain, strict=True):
        np.testing.assert_allclose(found, np.asarray(expected), atol=1e-6)
    assert state.moments["a"]["state0"].dtype == (np.uint8 if bits == 8 else np.float32)


def test_optax_matches_optax_and_keeps_old_state(jax, jnp, need):
    optax = need("optax")
    params, gradient = jnp.asarray(W), jnp.asarray(reference.gaussian(W.shape, seed=9))
    ours, theirs = fb.jax.optimizer("adamw", 1e-2, bits=32), optax.adamw(1e-2, weight_decay=1e-2)
    state = ours.init(params)
    expected, _ = theirs.update(gradient, theirs.init(params), params)
    for _ in range(2):
        np.testing.assert_allclose(ours.update(gradient, state, params)[0], expected, atol=1e-6)
    assert_same_bits(params, W)
    with pytest.raises(ValueError, match="a parameter's state"):
        ours.update(gradient, ours.init(params[:5]), params)
    with pytest.raises(ValueError, match="needs `params`"):
        ours.update(gradient, state)


_SAME_FIELDS = {
    ("xla_frame", "XLA_FFI_CallFrame"): "api=api context=ctx stage=stage arguments=args "
    "arguments.count=args.size results.buffers=rets.rets attributes.count=attrs.size "
    "attributes.types=attrs.types attributes.values=attrs.attrs",
    ("xla_api", "XLA_FFI_Api"): "version.minor=api_version.minor_version "
    "create_error=XLA_FFI_Error_Create get_stream=XLA_FFI_Stream_Get "
    "get_ordinal=XLA_FFI_DeviceOrdinal_Get",
    ("xla_extension", "XLA_FFI_Metadata_Extension"): "type=extension_base.type metadata=metadata",
    ("xla_metadata", "XLA_FFI_Metadata"): "version=api_version traits=traits",
    ("xla_buffer", "XLA_FFI_Buffer"): "data=data",
    ("xla_array", "XLA_FFI_Array"): "count=size data=data",
    ("xla_error_request", "XLA_FFI_Error_Create_Args"): "message=message code=errc",
    ("xla_stream_request", "XLA_FFI_Stream_Get_Args"): "context=ctx stream=stream",
    ("xla_ordinal_request", "XLA_FFI_DeviceOrdinal_Get_Args"): "ordinal=device_ordinal",
}


def test_our_declarations_agree_with_jaxlibs_header(jax):
    native = pathlib.Path(__file__).parents[2] / "native"
    if not (shutil.which("cc") and native.exists()):
        pytest.skip("needs a C compiler and the sources")
    lines = ['#include "common/xla_abi.h"', '#include "xla/ffi/api/c_api.h"']
    for (ours, theirs), pairs in _SAME_FIELDS.items():
        for mine, other in (pair.split("=") for pair in pairs.split()):
            same = f"offsetof({ours}, {mine}) == offsetof({theirs}, {other})"
            lines.append(f'_Static_assert({same}, "{ours}.{mine}");')
    command = ["cc", "-fsyntax-only", "-xc", f"-I{native}", f"-I{jax.ffi.include_dir()}", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

"""The optimizers in float64, straight from their papers, and helpers to run fewbits beside them."""

import json
import math

import fewbits as fb
import numpy as np

NAMES = ["adam", "adamw", "ademamix", "lion", "sgd", "rmsprop", "adagrad", "lamb", "lars"]

# Between them, every option of every optimizer.
TORCH_CASES = [
    ("adam", {}),
    ("adam", {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3, "maximize": True}),
    ("adam", {"amsgrad": True, "betas": (0.0, 0.5)}),
    ("adamw", {"weight_decay": 0.3}),
    ("sgd", {"weight_decay": 0.1}),
    ("sgd", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("sgd", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("rmsprop", {"weight_decay": 0.1, "eps": 1e-3}),
    ("rmsprop", {"momentum": 0.9, "alpha": 0.9}),
    ("rmsprop", {"centered": True, "alpha": 0.8, "momentum": 0.5}),
    ("adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
]
CASES = [
    *TORCH_CASES,
    ("adam", {"decoupled_weight_decay": True, "weight_decay": 0.3, "gradient_scale": 1e-8}),
    ("ademamix", {"weight_decay": 0.1, "betas": (0.9, 0.99, 0.98)}),
    ("ademamix", {"t_alpha": 4, "t_beta3": 5, "alpha": 8.0, "betas": (0.5, 0.99, 0.95)}),
    ("lion", {"weight_decay": 0.5}),
    ("lamb", {"weight_decay": 0.2}),
    ("lamb", {"bias_correction": False, "decoupled_weight_decay": False, "weight_decay": 0.2}),
    ("lamb", {"max_unorm": 0.5, "weight_decay": 0.2, "amsgrad": True}),
    ("lamb", {"max_unorm": 0}),
    ("lars", {"weight_decay": 0.2, "trust_coefficient": 0.5}),
    ("lars", {"momentum": 0, "trust_coefficient": 1.0}),
    ("lars", {"max_unorm": 0.3, "nesterov": True, "weight_decay": 0.2}),
]


def case_id(value):
    return "-".join(value) or "defaults" if isinstance(value, dict) else None


def _ratio(top, bottom):
    return top / bottom if top > 0 and bottom > 0 else None


def _clip(limit, p, direction):
    ratio = _ratio(limit * np.linalg.norm(p), np.linalg.norm(direction))
    return 1 if ratio is None else min(1, ratio)


def _adam(name, p, g, s, t, lr, decay, o):
    (b1, b2), eps = o.get("betas", (0.9, 0.999)), o.get("eps", 1e-6 if name == "lamb" else 1e-8)
    if not o.get("decoupled_weight_decay", name != "adam"):
        g, decay = g + decay * p, 0
    m = s["average"] = b1 * s.get("average", 0) + (1 - b1) * g
    v = s["square"] = b2 * s.get("square", 0) + (1 - b2) * g * g
    if o.get("amsgrad"):
        v = s["max_square"] = np.maximum(s.get("max_square", 0), v)
    c1, c2 = (1 - b1**t, 1 - b2**t) if o.get("bias_correction", True) else (1, 1)
    direction = m / c1 / (np.sqrt(v / c2) + eps)
    if name == "lamb" and o.get("max_unorm") is None:
        direction = direction + decay * p
        return p - lr * (_ratio(np.linalg.norm(p), np.linalg.norm(direction)) or 1) * direction
    clip = _clip(o.get("max_unorm", 0), p, direction * c1 / math.sqrt(c2))
    return p - lr * (clip * direction + decay * p)


def _ademamix(name, p, g, s, t, lr, decay, o):
    (b1, b2, b3), alpha = o.get("betas", (0.9, 0.999, 0.9999)), o.get("alpha", 5)
    alpha *= min(1, t / o.get("t_alpha", 1))
    done = min(1, t / o.get("t_beta3", 1))
    b3 = math.exp(math.log(b1) * math.log(b3) / ((1 - done) * math.log(b3) + done * math.log(b1)))
    m = s["average"] = b1 * s.get("average", 0) + (1 - b1) * g
    v = s["square"] = b2 * s.get("square", 0) + (1 - b2) * g * g
    r = s["slow_average"] = b3 * s.get("slow_average", 0) + (1 - b3) * g
    return p - lr * ((m / (1 - b1**t) + alpha * r) / (np.sqrt(v / (1 - b2**t)) + 1e-8) + decay * p)


def _lion(name, p, g, s, t, lr, decay, o):
    m = s.get("average", 0)
    s["average"] = 0.99 * m + 0.01 * g
    return p - lr * (np.sign(0.9 * m + 0.1 * g) + decay * p)


def _sgd(name, p, g, s, t, lr, decay, o):
    momentum, size = o.get("momentum", 0.9 if name == "lars" else 0), np.linalg.norm(p)
    if name == "lars" and o.get("max_unorm") is None:
        ratio = _ratio(o.get("trust_coefficient", 1e-3) * size, np.linalg.norm(g) + decay * size)
        g, lr = lr * (ratio or 1) * (g + decay * p), 1
    else:
        g = g + decay * p
    if momentum:
        fresh = g if t == 1 else (1 - o.get("dampening", 0)) * g
        m = s["momentum"] = momentum * s.get("momentum", 0) + fresh
        g = g + momentum * m if o.get("nesterov") else m
    return p - lr * _clip(o.get("max_unorm", 0), p, g) * g


def _rmsprop(name, p, g, s, t, lr, decay, o):
    alpha, g = o.get("alpha", 0.99), g + decay * p
    before = s.get("average", 0)
    v = alpha * (s.get("square", 0) + before**2) + (1 - alpha) * g * g
    if o.get("centered"):
        s["average"] = alpha * before + (1 - alpha) * g
        v = v - s["average"] ** 2
    s["square"] = v
    direction = g / (np.sqrt(v) + o.get("eps", 1e-8))
    if o.get("momentum"):
        direction = s["momentum"] = o["momentum"] * s.get("momentum", 0) + direction
    return p - lr * direction


def _adagrad(name, p, g, s, t, lr, decay, o):
    g = g + decay * p
    v = s["square"] = s.get("square", o.get("initial_accumulator_value", 0)) + g * g
    return p - lr / (1 + (t - 1) * o.get("lr_decay", 0)) * g / (np.sqrt(v) + 1e-10)


_RULES = dict(
    zip(NAMES, [_adam, _adam, _ademamix, _lion, _sgd, _rmsprop, _adagrad, _adam, _sgd], strict=True)
)


def reference_step(name, p, g, state, t, lr, **options):
    """Returns the new parameter, and updates the dict `state`."""
    scale = options.get("gradient_scale", 1) * (-1 if options.get("maximize") else 1)
    decay = options.get("weight_decay", 0.01 if name == "adamw" else 0)
    p, g = np.asarray(p, np.float64), scale * np.asarray(g, np.float64)
    return _RULES[name](name, p, g, state, t, lr, decay, options)


def dynamic_map(signed):
    """In float64, from the format's definition."""
    levels = [0.0, 1.0]
    for decade in range(7):
        edges = np.linspace(0.1, 1, 2 ** (decade + (not signed)) + 1)
        centres = (edges[:-1] + edges[1:]) / 2 * 10.0 ** (decade - 6)
        levels += [*centres, *(-centres if signed else [])]
    return np.sort(levels)


MAPS = {signed: dynamic_map(signed) for signed in (False, True)}


def map_of(state_name):
    return MAPS["square" not in state_name]


def decoded(tensors, index=0):
    """One parameter's states by name, in float64, from what State.to_dict gave."""
    states = {}
    for name in json.loads(tensors["optimizer.config"].tobytes())["states"]:
        values = tensors[f"optimizer.{index}.{name}"]
        if values.dtype == np.uint8:
            scales = np.repeat(tensors[f"optimizer.{index}.{name}.scales"], 256)[: values.size]
            values = map_of(name)[values] * scales.reshape(values.shape)
        states[name] = values.astype(np.float64)
    return states


def run(place, name, params, steps, *, bits=8, paged=False, **options):
    """Takes one step for each list of gradients in `steps`. Returns the parameters and state."""
    params = [place.put(p) for p in params]
    state = fb.optim.init(name, params, bits=bits, paged=paged)
    for grads in steps:
        fb.optim.step(state, params, [g if g is None else place.put(g) for g in grads], **options)
    return [place.get(p) for p in params], state


def normal(rng, shapes, dtype=np.float32):
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        assert actual[key].tobytes() == array.tobytes(), key

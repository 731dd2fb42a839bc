"""The workloads in JAX and Optax: one `jit` for each step, whose state is donated.

A PDE's derivatives come from the variant "reverse", "forward" or "jet". Images have their channels
last, which is the layout that XLA is quickest in on a CPU.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.jet import jet

from benchmarks import workloads as spec

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "leaky_relu": lambda x: jax.nn.leaky_relu(x, spec.LEAK),
    "gelu": lambda x: x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)),  # `jet` has no rule for erfc
}


def network(workload, weights, x):
    x = jnp.moveaxis(x, 1, -1)
    layers = zip(workload.layers, weights, strict=True)
    for number, (layer, (W, b, *affine)) in enumerate(layers, start=1):
        if layer.kernel:
            geometry = [layer.stride] * 2, [(layer.pad, layer.pad)] * 2
            layout = ("NHWC", "OIHW", "NHWC")
            x = b + jax.lax.conv_general_dilated(x, W, *geometry, dimension_numbers=layout)
        else:
            x = b + jnp.moveaxis(x, -1, 1).reshape(len(x), -1) @ W.T
        if affine:
            x = affine[0] * jax.nn.standardize(x, (0, 1, 2), epsilon=spec.NORM_EPSILON) + affine[1]
        if number < len(weights):
            x = ACTIVATIONS[workload.activation](x)
        if step := layer.pool:  # the gradient of `reduce_window` is slower than that of slices
            x = jnp.maximum(x[:, :-1:step], x[:, 1::step])
            x = jnp.maximum(x[:, :, :-1:step], x[:, :, 1::step])
    return x


def cross_entropy(scores, labels):
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(scores, labels))


def classify(workload, variant, weights, x, labels):
    return cross_entropy(network(workload, weights, x), labels)


def pde(workload, variant, weights, x, t):
    ones = jnp.ones_like(x)

    def solution(x, t):
        return network(workload, weights, jnp.concatenate([x, t], 1))

    def derivative(f):
        if variant == "reverse":
            return jax.grad(lambda v: jnp.sum(f(v)))
        return lambda v: jax.jvp(f, [v], [ones])[1]

    functions = [lambda x: solution(x, t)]
    if variant == "jet":
        u, higher = jet(functions[0], [x], [[ones] + [jnp.zeros_like(x)] * (workload.order - 1)])
        u_x, u_n = higher[0], higher[-1]
    else:
        for _ in range(workload.order):
            functions.append(derivative(functions[-1]))
        u, u_x, u_n = (functions[order](x) for order in (0, 1, -1))
    u_t = derivative(lambda t: solution(x, t))(t)
    return jnp.mean((u_t + u * u_x - spec.VISCOSITY * u_n) ** 2)


gradient_clip = jax.custom_vjp(lambda x: x)
gradient_clip.defvjp(lambda x: (x, ()), lambda _, g: (g.clip(-spec.GATE_CLIP, spec.GATE_CLIP),))


def sequence(workload, variant, weights, xs, labels):
    (W, b), (readout, readout_bias) = weights

    def advance(state, x):
        cell, output = state
        inputs = gradient_clip(b + jnp.concatenate([x, output], 1) @ W.T)
        new, write, keep, read = jnp.split(inputs, 4, 1)
        cell = jax.nn.sigmoid(write) * jnp.tanh(new) + jax.nn.sigmoid(keep) * cell
        output = jax.nn.sigmoid(read) * jnp.tanh(cell)
        return (cell, output), output

    start = jnp.zeros((xs.shape[1], readout.shape[1]))
    _, outputs = jax.lax.scan(advance, (start, start), xs)
    return cross_entropy(readout_bias + outputs.reshape(len(labels), -1) @ readout.T, labels)


def ode(workload, variant, weights, y, target):
    def advance(y, _):
        return spec.runge_kutta(
            functools.partial(network, workload, weights), y, workload.loop
        ), None

    return jnp.mean((jax.lax.scan(advance, y, length=workload.loop)[0] - target) ** 2)


def critic(workload, variant, weights, real, generated, mixed):
    model = functools.partial(network, workload, weights)
    slopes = jax.grad(lambda x: jnp.sum(model(x)))(mixed)
    excess = jnp.sqrt(jnp.sum(slopes**2, (1, 2, 3))) - 1
    return jnp.mean(model(generated)) - jnp.mean(model(real)) + spec.PENALTY * jnp.mean(excess**2)


def place(array, device):
    jax.config.update("jax_platforms", "cuda,cpu")
    jax.config.update("jax_default_matmul_precision", "float32")  # and not TensorFloat
    jax.config.update("jax_default_device", jax.devices("cuda")[device])
    return jnp.asarray(array)


def build(workload, variant, noise):
    tasks = {"classify": classify, "pde": pde, "sequence": sequence, "critic": critic, "ode": ode}
    differentiate = jax.value_and_grad(functools.partial(tasks[workload.task], workload, variant))
    optimizer = optax.sgd(workload.rate)
    if workload.update == "adam":
        adam = optax.adam(spec.ADAM_RATE, eps=spec.ADAM_EPSILON)
        optimizer = optax.chain(optax.clip_by_global_norm(spec.MAX_NORM), adam)
    elif workload.update == "private":
        aggregate = optax.contrib.differentially_private_aggregate
        optimizer = optax.chain(aggregate(spec.MAX_NORM, noise, jax.random.key(0)), optimizer)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def advance(weights, state, *batch):
        if workload.update == "private":
            alone = [array[:, None] for array in batch]
            loss, gradients = jax.vmap(functools.partial(differentiate, weights))(*alone)
        else:
            loss, gradients = differentiate(weights, *batch)
        changes, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, changes), state, jnp.mean(loss)

    weights = [
        (W, b, *(np.ones_like(b), np.zeros_like(b)) * layer.normalises)
        for layer, (W, b) in zip(workload.layers, workload.weights(), strict=True)
    ]
    weights = jax.tree.map(jnp.array, weights)
    state = optimizer.init(weights)

    def step(*batch):
        nonlocal weights, state
        weights, state, loss = jax.block_until_ready(advance(weights, state, *batch))
        return float(loss)

    return step, lambda: np.array(weights[0][0])

"""The workloads in catenary. The variants are "eager", "compile" and, for a PDE, "taylor"."""

import functools

import numpy as np

import catenary as ct
import catenary.functions as F
import catenary.links as L
from benchmarks import workloads as spec

ACTIVATIONS = {
    "relu": F.relu,
    "tanh": F.tanh,
    "leaky_relu": lambda x: F.leaky_relu(x, spec.LEAK),
    "gelu": F.gelu,
}


class Network(ct.ChainList):
    def __init__(self, workload):
        super().__init__()
        self.activation = ACTIVATIONS[workload.activation]
        self.pools = [layer.pool for layer in workload.layers]
        for layer, (W, b) in zip(workload.layers, workload.weights(), strict=True):
            kind = L.Convolution2D if layer.kernel else L.Linear
            geometry = (layer.kernel, layer.stride, layer.pad) if layer.kernel else ()
            with ct.using_config("dtype", W.dtype):
                link = kind(W.shape[1], len(W), *geometry, initialW=W, initial_bias=b)
                if layer.normalises:
                    link = ct.Sequential(link, L.BatchNormalization(len(W), eps=spec.NORM_EPSILON))
            self.append(link)

    def forward(self, x):
        *hidden, last = self
        for link, pool in zip(hidden, self.pools, strict=False):
            x = self.activation(link(x))
            x = F.max_pooling_2d(x, 2, pool, cover_all=False) if pool else x
        return last(x)


def classify(model, x, labels):
    return F.softmax_cross_entropy(model(x), labels)


def classifier_step(optimizer):
    """A step that tells the optimizer its batch, as one on several ranks must know its size."""
    model = optimizer.target

    def step(x, labels):
        optimizer.update(functools.partial(classify, model), x, labels)

    return step


def check_same_weights(optimizer, reference):
    for found, expected in zip(optimizer.target.params(), reference.target.params(), strict=True):
        np.testing.assert_allclose(found.array, expected.array, rtol=0, atol=1e-4)


def gradients(y, *xs):
    return ct.grad([F.sum(y)], xs, enable_double_backprop=True)


def pde(order, uses_taylor_mode, model, x, t):
    if uses_taylor_mode:
        along_x = ct.func.derivatives(lambda x: model(F.concat([x, t])), x, order)
        _, u_t = ct.func.derivatives(lambda t: model(F.concat([x, t])), t, 1)
    else:
        x, t = ct.Variable(x), ct.Variable(t)
        u = model(F.concat([x, t]))
        u_t, u_x = gradients(u, t, x)
        along_x = [u, u_x]
        while len(along_x) <= order:
            along_x += gradients(along_x[-1], x)
    return F.mean((u_t + along_x[0] * along_x[1] - spec.VISCOSITY * along_x[-1]) ** 2)


def sequence(uses_scan, model, xs, labels):
    gates, readout = model

    def advance(state, x):
        cell, output = state
        inputs = F.gradient_clip(gates(F.concat([x, output])), spec.GATE_CLIP)
        new, write, keep, read = F.split_axis(inputs, 4, 1)
        cell = F.sigmoid(write) * F.tanh(new) + F.sigmoid(keep) * cell
        output = F.sigmoid(read) * F.tanh(cell)
        return (cell, output), output

    state = (model.xp.zeros((xs.shape[1], readout.W.shape[1]), xs.dtype),) * 2
    if uses_scan:
        _, stacked = ct.func.scan(advance, state, xs)
        return classify(readout, stacked.reshape(len(labels), -1), labels)
    outputs = []
    for x in xs:
        state, output = advance(state, x)
        outputs.append(output)
    return classify(readout, F.concat(outputs, 0), labels)


def ode(steps, model, y, target):
    y, _ = ct.func.scan(lambda y, _: (spec.runge_kutta(model, y, steps), None), y, length=steps)
    return F.mean((y - target) ** 2)


def critic(model, real, generated, mixed):
    mixed = ct.Variable(mixed)
    (slopes,) = gradients(model(mixed), mixed)
    excess = F.sqrt(F.sum(slopes**2, (1, 2, 3))) - 1
    return F.mean(model(generated)) - F.mean(model(real)) + spec.PENALTY * F.mean(excess**2)


def place(array, device):
    return ct.get_device(device).send(array)


def build(workload, variant, noise):
    ct.get_device(workload.device).use()
    model = Network(workload).to_device(workload.device)
    loss_of = {
        "classify": classify,
        "pde": functools.partial(pde, workload.order, variant == "taylor"),
        "sequence": functools.partial(sequence, workload.loop > 0),
        "ode": functools.partial(ode, workload.loop),
        "critic": critic,
    }[workload.task]

    def loss(*batch):
        return loss_of(model, *batch)

    if workload.update == "adam":
        optimizer = ct.optimizers.Adam(spec.ADAM_RATE, eps=spec.ADAM_EPSILON).setup(model)
        optimizer.add_hook(ct.optimizer_hooks.GradientClipping(spec.MAX_NORM))
    else:
        optimizer = ct.optimizers.SGD(workload.rate).setup(model)

    if workload.update == "private":
        private = ct.privacy.PrivateOptimizer(
            optimizer,
            max_norm=spec.MAX_NORM,
            noise_multiplier=noise,
            batch_size=workload.batch,
            dataset_size=100 * workload.batch,
        )

        def step(*batch):
            return private.update(loss, *batch)

    else:

        def step(*batch):
            value = loss(*batch)
            model.cleargrads()
            value.backward()
            optimizer.update()
            return value

    # A private update compiles itself, and the manual calls it directly.
    run = step if variant == "eager" or workload.update == "private" else ct.compile(step)
    return lambda *batch: run(*batch).item(), lambda: ct.cuda.to_cpu(next(model.params()).array)

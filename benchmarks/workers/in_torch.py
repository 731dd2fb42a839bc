"""The workloads in PyTorch, and the private ones in Opacus.

A variant is words joined by "+": "eager" or "compile", or for Opacus "hooks" or "ghost"; and
"channels_last" for that memory format.
"""

import functools

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks import workloads as spec

ACTIVATIONS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "leaky_relu": lambda: nn.LeakyReLU(spec.LEAK),
    "gelu": nn.GELU,
}


def network(workload):
    modules, is_flat = [], not workload.has_images
    for layer, (W, b) in zip(workload.layers, workload.weights(), strict=True):
        if layer.kernel:
            module = nn.Conv2d(W.shape[1], len(W), layer.kernel, layer.stride, layer.pad)
        else:
            modules += [] if is_flat else [nn.Flatten()]
            module, is_flat = nn.Linear(W.shape[1], len(W)), True
        module.load_state_dict({"weight": torch.from_numpy(W), "bias": torch.from_numpy(b)})
        modules += [module, nn.BatchNorm2d(len(W), spec.NORM_EPSILON)][: 1 + layer.normalises]
        modules += [ACTIVATIONS[workload.activation]()]
        modules += [nn.MaxPool2d(2, layer.pool)] if layer.pool else []
    return nn.Sequential(*modules[:-1])


def classify(model, x, labels, criterion=cross_entropy):
    return criterion(model(x), labels.long())


def gradients(y, *xs):
    return torch.autograd.grad(y.sum(), xs, create_graph=True)


def pde(order, model, x, t):
    x.requires_grad = t.requires_grad = True
    u = model(torch.cat([x, t], 1))
    u_t, u_x = gradients(u, t, x)
    along_x = [u, u_x]
    while len(along_x) <= order:
        along_x += gradients(along_x[-1], x)
    return ((u_t + u * u_x - spec.VISCOSITY * along_x[-1]) ** 2).mean()


def sequence(model, xs, labels):
    gates, _, readout = model
    cell = torch.zeros(xs.shape[1], readout.in_features, device=xs.device)
    outputs = [cell]
    for x in xs:
        inputs = gates(torch.cat([x, outputs[-1]], 1))
        inputs.register_hook(lambda g: torch.clamp(g, -spec.GATE_CLIP, spec.GATE_CLIP))
        new, write, keep, read = torch.chunk(inputs, 4, 1)
        cell = torch.sigmoid(write) * torch.tanh(new) + torch.sigmoid(keep) * cell
        outputs.append(torch.sigmoid(read) * torch.tanh(cell))
    return classify(readout, torch.cat(outputs[1:]), labels)


def ode(steps, model, y, target):
    for _ in range(steps):
        y = spec.runge_kutta(model, y, steps)
    return ((y - target) ** 2).mean()


def critic(model, real, generated, mixed):
    mixed.requires_grad = True
    (slopes,) = gradients(model(mixed), mixed)
    excess = (slopes**2).sum((1, 2, 3)).sqrt() - 1
    return model(generated).mean() - model(real).mean() + spec.PENALTY * (excess**2).mean()


def privately(model, optimizer, batch, noise, is_ghost):
    """The optimizer and the loss for DP-SGD."""
    from opacus import grad_sample, optimizers
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    kind = optimizers.DPOptimizerFastGradientClipping if is_ghost else optimizers.DPOptimizer
    limit = {"max_grad_norm": spec.MAX_NORM}
    optimizer = kind(optimizer, noise_multiplier=noise, expected_batch_size=batch, **limit)
    if not is_ghost:
        return optimizer, functools.partial(classify, grad_sample.GradSampleModule(model))
    model = grad_sample.GradSampleModuleFastGradientClipping(model, **limit)
    criterion = DPLossFastGradientClipping(model, optimizer, nn.CrossEntropyLoss())
    return optimizer, functools.partial(classify, model, criterion=criterion)


def place(array, device):
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32 in every library
    return torch.from_numpy(array).cuda(device)


def build(workload, variant, noise):
    words, model = variant.split("+"), network(workload)
    if workload.device >= 0:
        model = model.cuda(workload.device)
    if "channels_last" in words:
        model = model.to(memory_format=torch.channels_last)
    parameters = list(model.parameters())
    tasks = {
        "classify": classify,
        "pde": functools.partial(pde, workload.order),
        "sequence": sequence,
        "critic": critic,
        "ode": functools.partial(ode, workload.loop),
    }
    loss_of = functools.partial(tasks[workload.task], model)
    if workload.update == "adam":
        optimizer = torch.optim.Adam(parameters, spec.ADAM_RATE, eps=spec.ADAM_EPSILON, fused=True)
    else:
        optimizer = torch.optim.SGD(parameters, workload.rate)
    if workload.update == "private":
        optimizer, loss_of = privately(model, optimizer, workload.batch, noise, "ghost" in words)
    if "compile" in words:
        loss_of = torch.compile(loss_of)

    def step(*batch):
        loss = loss_of(*map(torch.as_tensor, batch))
        loss.backward()
        if workload.update == "adam":
            nn.utils.clip_grad_norm_(parameters, spec.MAX_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step, lambda: parameters[0].detach().cpu().numpy()

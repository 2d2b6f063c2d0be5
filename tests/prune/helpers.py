"""Small models, and the dense references that pruned ones are compared with."""

import copy
from itertools import pairwise

import torch
from torch import nn

import blockwright as bw


def mlp(*sizes, bias=True):
    layers = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs, bias=bias), nn.Tanh()]
    return nn.Sequential(*layers[:-1])


def sparse_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, bw.nn.Linear)}


def notes(model):
    return {layer.name: layer.note for layer in bw.sparsity_report(model).layers}


def matrix(layer):
    return layer.layout.unpack(layer.values.detach())


def masked(dense, sparse):
    """A copy of `dense`, with zeros wherever `sparse` has no block."""
    reference = copy.deepcopy(dense)
    for name, layer in sparse_layers(sparse).items():
        parent_name, _, child = name.rpartition(".")
        parent = reference.get_submodule(parent_name)
        if isinstance(parent, nn.MultiheadAttention) and child != "out_proj":
            weight = getattr(parent, f"{child}_weight")
            if weight is None:
                weight = parent.in_proj_weight.detach().chunk(3)["qkv".index(child[0])]
        else:
            original = reference.get_submodule(name)
            weight = original.weight if isinstance(original, nn.Linear) else original.weight.T
        weight.detach().mul_(layer.layout.unpack(torch.ones_like(layer.values)))
    return reference


def snapshot(model):
    """What must be the same again after a failure."""
    modules = [
        (name, id(m), type(m), m.training, len(m._forward_pre_hooks), sorted(vars(m)))
        for name, m in model.named_modules(remove_duplicate=False)
    ]
    tensors = [
        (name, id(tensor), tensor.detach().numpy().tobytes())
        for name, tensor in model.state_dict(keep_vars=True).items()
    ]
    return modules, tensors

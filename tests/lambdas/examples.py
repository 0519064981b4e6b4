"""Functions of an image as users write them, in source form so that they name themselves."""

import math

import numpy as np
import torch
from torch.nn import functional

POINTWISE = [
    *("x.clip(-20, 20)", "torch.clamp(x, min=0)", "x.clamp(max=3)", "x.clamp(3, 1)", "x.clamp_min(0.5)"),
    *("np.clip(x, 0, 2)", "np.clip(x, a_min=None, a_max=1.5)", "functional.relu(x)", "255 - x", "x - 1", "-x"),
    *("(x / 255.0 - 0.5) * 2", "(x / 3).long()", "x * math.pi + 1", "x > 0", "x >= 2", "x < 2", "x <= 0.1", "0.1 < x"),
    *("x != 3", "x.eq(2).float()", "(x == 1) | (x == 2)", "torch.logical_or(x == 2, x == 3).to(torch.uint8) * 255"),
    *("~(x > 1)", "1 - (x > 0).int()", "torch.where(x > 1, 1, 0)", "torch.where(x == 2, 1, x)"),
    *("torch.where(x > 1, x, 0)", "torch.where(x < 0, 0, x)", "np.where(x > 0, 1, 0)", "np.where(x >= 3, 0, x)"),
    *("(x > 0).astype(np.uint8)", "x.astype('float32') + 1", "(x > 1).type(torch.int64)", "x.double() / 7"),
    *("-1 * torch.ones_like(x)", "np.zeros_like(x)", "torch.full_like(x, 3)", "x.masked_fill(x > 2, 7)"),
    *("x.long().float() / 2", "x.bool().float()", "x.numpy() * 0.5"),
    *("torch.as_tensor(x) + 1", "torch.as_tensor(x > 1, dtype=torch.float32)", "torch.tensor(x).double() * 2"),
    *("np.array(x) > 0", "np.asarray(x, np.float64) / 3", "torch.from_numpy(np.array(x, dtype='float32')) - 1"),
    *("np.isin(x, [1, 2, 255])", "np.isin(x, range(3)).astype(np.uint8)", "x.detach() > 2", "x.clamp_(1, 3)"),
    *("torch.isin(x, torch.tensor([2, 4], device=x.device)).float()", "x.float().div_(255).sub_(0.5)"),
    *("x.masked_fill_(x == 4, 3)", "x + 0.5 if isinstance(x, torch.Tensor) else x - 0.5"),
    *("x > 1 if isinstance(x, (np.ndarray, list)) or not torch.is_tensor(x) else x < 1",),
]
OTHERS = [
    *("torch.where(x > 1, torch.tensor(1.0), torch.tensor(0.0))", "x * torch.tensor(0.5, dtype=torch.float64)"),
    *("np.mean(x, axis=0)[np.newaxis]", "np.max(x, 0, keepdims=True)", "np.any(x > 3, axis=(0, 1))", "x / np.max(x)"),
    *("(x - np.min(x)) / (np.max(x) - np.min(x))", "np.max(x) - x", "np.argmax(x, axis=0)", "x.float().sigmoid_()"),
    *("np.array(x, float) / np.array(x, float).std()", "np.repeat(x, 3, axis=0)", "x.repeat_interleave(2, dim=0)"),
    *("np.flip(x, 1).copy()", "np.reshape(x[:, ::2], (2, -1))", "np.round(np.nan_to_num(x / 2))"),
    *("x", "x.float()", "x.to(dtype=torch.half)", "x.clone()", "x[0:1]", "x[[1, 0]]", "x[[0], ..., ::2]", "x[None]"),
    *("x[0]", "x[:, 1:-1]", "x[..., :1].squeeze(-1)", "x.unsqueeze(-1)", "x[:1].squeeze()", "x.transpose(1, 2)"),
    *("np.expand_dims(x[0], axis=0)", "np.moveaxis(x, 0, -1)", "x[:1].repeat(3, *[1] * (x.ndim - 1))", "x.flip(-1)"),
    *(
        "x.reshape(x.shape[0], -1)",
        "torch.sigmoid(x)",
        "x.float().softmax(0)",
        "abs(x) ** 0.5",
        "x // 2 % 3",
        "x * 100",
    ),
    *(
        "(x - x.min()) / (x.max() - x.min())",
        "(x - x.float().mean()) / x.float().std()",
        "x * (x > 1)",
        "2 / (x + 0.5)",
    ),
    *("x.sum(0, keepdim=True) > 3", "torch.argmax(x, dim=0, keepdim=True)", "(x > 1) & (x < 3)", "x.max()"),
    *("torch.cat([x == 1, x == 2], dim=0).float()", "torch.stack([x[0] == k for k in range(3)])", "x == 300"),
    *("np.concatenate([x, x], axis=0)", "np.log1p(np.abs(x.astype(np.float32)))", "np.maximum(x, 1)", "x + x[:1]"),
    *(
        "np.logical_and(x > 0, x < 3)",
        "torch.where(x > 0, torch.ones_like(x), torch.zeros_like(x))",
        "x.add(1, alpha=2)",
    ),
    *(
        "x if x.shape[0] == 3 else x[:1]",
        "x / np.sqrt(2)",
        "np.float32(2) * x",
        "x.astype(torch.int32)",
        "torch.where(x != 2, 0, x)",
        "torch.where(x > 0, 5, x)",
    ),
]


def function_of(source):
    return eval(f"lambda x: {source}", {"torch": torch, "np": np, "math": math, "functional": functional})


def merge_classes(label):
    label[label == 3] = 1
    label *= 2
    return label

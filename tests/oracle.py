"""The models as textbook nn.Modules, built from torch.nn's own layers. They share no code with fasticl."""

import torch
from torch import nn
from torch.nn import functional


class Mixer(nn.Module):
    def __init__(self, width, state, conv, expand):
        super().__init__()
        inner, rank = expand * width, -(-width // 16)
        self.in_proj, self.out_proj = nn.Linear(width, 2 * inner, False), nn.Linear(inner, width, False)
        self.conv1d = nn.Conv1d(inner, inner, conv, groups=inner)
        self.x_proj, self.dt_proj = nn.Linear(inner, rank + 2 * state, False), nn.Linear(rank, inner)
        self.A_log, self.D = nn.Parameter(torch.empty(inner, state)), nn.Parameter(torch.empty(inner))

    def forward(self, x):
        u, z = self.in_proj(x).chunk(2, -1)
        u = functional.silu(self.conv1d(functional.pad(u.mT, (self.conv1d.kernel_size[0] - 1, 0)))).mT
        state, h, ys = self.A_log.shape[1], 0, []
        for token in u.unbind(1):
            dt, B, C = self.x_proj(token).split([self.dt_proj.in_features, state, state], -1)
            dt = functional.softplus(self.dt_proj(dt))[..., None]
            h = torch.exp(-dt * self.A_log.exp()) * h + dt * B[:, None] * token[..., None]
            ys.append(torch.einsum("ben,bn->be", h, C) + self.D * token)
        return self.out_proj(torch.stack(ys, 1) * functional.silu(z))


class Oracle(nn.Module):
    def __init__(self, settings, layout):
        super().__init__()
        self.kind, width, layers = settings["model"], settings["width"], settings["layers"]
        direct, table = settings.get("direct_input"), layout.symbols and settings.get("read_in") != "torch"
        self.embed = nn.Identity() if direct else (nn.Embedding if table else nn.Linear)(layout.features, width)
        self.tokens = torch.eye(layout.features).double() if layout.symbols and (direct or not table) else None
        self.readout, self.norm = nn.Linear(width, layout.outputs), nn.Identity()
        if self.kind == "transformer":
            self.position, self.norm = nn.Parameter(torch.empty(layout.tokens, width)), nn.LayerNorm(width)
            activation = dict(relu=nn.ReLU(), gelu=nn.GELU("tanh"))[settings["activation"]]
            sizes = width, settings["heads"], width * settings["mlp_ratio"]
            self.blocks = nn.ModuleList(
                nn.TransformerEncoderLayer(*sizes, 0, activation, batch_first=True, norm_first=True)
                for _ in range(layers)
            )
        elif self.kind == "mamba":
            self.residual = settings["block"] == "residual"
            norm = (lambda: nn.LayerNorm(width)) if self.residual else nn.Identity
            sizes = width, settings["state"], settings["conv"], settings["expand"]
            self.blocks = nn.ModuleList(nn.ModuleDict(dict(norm=norm(), mixer=Mixer(*sizes))) for _ in range(layers))
            self.norm = norm()
        else:
            self.rnn = dict(lstm=nn.LSTM, gru=nn.GRU)[self.kind](
                layout.features if direct else width, width, layers, batch_first=True
            )

    def forward(self, inputs):
        x = self.embed(inputs if self.tokens is None else self.tokens[inputs])
        if self.kind == "transformer":
            x, later = x + self.position, torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            for block in self.blocks:
                x = block(x, later)
        elif self.kind == "mamba":
            for block in self.blocks:
                x = self.residual * x + block["mixer"](block["norm"](x))
        else:
            x = self.rnn(x)[0]
        return self.readout(self.norm(x))

    def named(self, name):
        """Returns the parameter that corresponds to one of fasticl's parameter names."""
        if ".rnn." in name:
            return getattr(self.rnn, name.split(".")[-1][:-1] + name.split(".")[1])
        for ours, theirs in (
            (".attention_norm.", ".norm1."), (".mlp_norm.", ".norm2."), (".qkv.", ".self_attn.in_proj_"),
            (".mix.", ".self_attn.out_proj."), (".up.", ".linear1."), (".down.", ".linear2."),
        ):  # fmt: skip
            name = name.replace(ours, theirs)
        return self.get_parameter(name)


def oracle_with(settings, layout, weights):
    """Returns an fp64 oracle with these weights. A parameter that `weights` lacks (the QKV bias) is held at zero."""
    oracle = Oracle(settings, layout).double().requires_grad_(False)
    for parameter in oracle.parameters():
        parameter.zero_()
    for name, values in weights.items():
        oracle.named(name).copy_(values).requires_grad_()
    return oracle


def oracle_loss(oracle, prompts):
    inputs, targets = (tensor.double() if tensor.is_floating_point() else tensor for tensor in prompts[:2])
    outputs = oracle(inputs)[:, prompts.read]
    if targets.is_floating_point():
        each = functional.mse_loss(outputs, targets.view_as(outputs), reduction="none").mean(-1)
    else:
        each = functional.cross_entropy(outputs.mT, targets, reduction="none")
    return each.mean() if prompts.mask is None else (each * prompts.mask).sum() / prompts.mask.sum()

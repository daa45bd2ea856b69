"""The values that a preset gives to the settings a user leaves out. docs/presets.md explains them."""

from fasticl.settings.setting import Value

_Layer = dict[str, Value]

_SMALL_TRANSFORMER: _Layer = {
    "layers": 4, "width": 16, "heads": 2, "mlp_ratio": 2, "init": "fan-in", "init_scale": 0.6, "embed_std": 0.05,
    "readout_std": 0.05,
}  # fmt: skip

# Keyed by (task, model), where None stands for any. Later entries win; under them all lie the catalog's defaults.
_LAYERS: dict[str, dict[tuple[str | None, str | None], _Layer]] = {
    "laptop": {
        (None, None): {
            "dim": 3, "examples": 12, "batch": 16, "steps": 10_000, "optimiser": "muon", "lr": 3.5e-3, "beta2": 0.99,
            "warmup": 50, "schedule": "linear", "clip": 1.0, "layers": 2, "width": 32,
        },
        (None, "transformer"): _SMALL_TRANSFORMER,
        (None, "mamba"): {"state": 4},
        ("garg", None): {"dim": 4, "sparsity": 2, "task_hidden": 8, "tree_depth": 2, "curriculum": 500},
        ("raventos", None): {"noise_var": 0.25},
        ("hcg", None): {
            "inputs": 4, "examples": 4, "class_size": 2, "id_pool": 10, "ood_pool": 6, "steps": 60_000, "decay": 0.25,
            "evals": 20,
        },
        ("hcg", "transformer"): {"lr": 2e-3, "embed_std": 0.1, "readout_std": 0.2},
        ("hcg", "mamba"): {"lr": 2e-3},
    },
    "paper": {
        (None, "transformer"): {"dropout": 0.1, "qkv_bias": False},
        (None, "mamba"): {"layers": 2},
        (None, "lstm"): {"layers": 2},
        (None, "gru"): {"layers": 2},
        ("cap-mlp", None): {"dim": 3},
        ("garg", None): {
            "dim": 20, "examples": 41, "curriculum": 2000, "batch": 64, "steps": 500_000, "lr": 1e-4,
            "weight_decay": 0.0,
        },
        ("garg", "transformer"): {"layers": 12, "width": 256, "dropout": 0.0, "qkv_bias": True},
        ("raventos", None): {
            "dim": 8, "examples": 16, "noise_var": 0.25, "batch": 256, "steps": 500_000, "lr": 1e-3,
            "weight_decay": 0.0, "warmup": 250_000, "schedule": "linear",
        },
        ("raventos", "transformer"): {"layers": 8, "heads": 2, "dropout": 0.0, "qkv_bias": True},
        ("hcg", None): {
            "examples": 5, "batch": 16, "steps": 768 * 1024, "warmup": 64 * 1024, "schedule": "inverse-sqrt",
            "weight_decay": 5e-4, "lr": 1e-3, "evals": 48,
        },
        ("hcg", "transformer"): {"layers": 8, "heads": 2, "lr": 2e-4, "dropout": 0.0, "qkv_bias": True},
        ("hcg", "mamba"): {"lr": 5e-4, "block": "bare"},
    },
}  # fmt: skip


def preset_values(preset: str, task: str, model: str) -> dict[str, Value]:
    """The preset's values for one task and model, including some for settings that neither has."""
    values: dict[str, Value] = {}
    for (its_task, its_model), layer in _LAYERS[preset].items():
        if its_task in (None, task) and its_model in (None, model):
            values |= layer
    return values

"""The values that each preset gives to the settings that a user leaves out.

docs/reference/presets.md gives the reasons for them.
"""

from fasticl.settings.setting import Value

_Values = dict[str, Value]

# How the start-up message describes each preset.
SCALES = {
    "laptop": "a small task and a small model",
    "small": "the paper's task with a small model",
    "paper": "the paper's own models",
}
_MUON: _Values = dict(optimiser="muon", beta2=0.99, warmup=50, schedule="linear", clip=1.0)
_SMALL_TRANSFORMER: _Values = dict(
    layers=4, heads=2, mlp_ratio=2, init="fan-in", init_scale=1.0, embed_std=0.05, readout_std=0.05
)
_GPT2: _Values = dict(
    dropout=0.0, embed_dropout=True, test_dropout=False, qkv_bias=True, activation="gelu", scale_residuals=True
)
_GARG: _Values = dict(dim=20, examples=41)
_RAVENTOS: _Values = dict(dim=8, examples=16, noise_var=0.25, separate_y=True)
_GUIDANCE: _Values = dict(examples=5, named_blanks=True)
_RECURRENT_GUIDANCE: _Values = dict(weight_decay=1e-3, steps=60_000, decay=0.2)

_HYBRID: _Values = dict(heads=2, mlp_ratio=2, state=4, embed_std=0.5)
_BARE: _Values = dict(layers=1, heads=4, init_scale=0.1, optimiser="adamw", lr=1e-2, weight_decay=0.0)
_BURSTY: _Values = dict(dim=63, examples=8)
_SEQUENCES: _Values = dict(layers=2)
_REGRESSION_TASKS = ("cap", "cap-classify", "cap-mlp", "cap-inputs", "garg", "raventos")

# Each preset is a series of layers, keyed by (task, model), where None matches any. Every layer that matches is
# applied in order on top of the catalog's defaults, so later entries win.
_LAYERS: dict[str, dict[tuple[str | None, str | None], _Values]] = {
    "laptop": {
        (None, None): dict(_MUON, dim=3, examples=12, batch=32, steps=4500, lr=5e-3, layers=2, width=32),
        (None, "transformer"): dict(_SMALL_TRANSFORMER, width=16),
        (None, "mamba"): dict(state=4),
        (None, "mamba2"): dict(state=8, heads=4),
        (None, "deltanet"): dict(width=16, heads=2, mlp_ratio=2),
        (None, "hybrid"): dict(_HYBRID, width=16),
        (None, "linear-attention"): _BARE,
        ("cap", "transformer"): dict(steps=3400, lr=1e-2, warmup=200, decay=0.4),
        ("garg", None): dict(dim=4, sparsity=2, task_hidden=8, tree_depth=2, curriculum=250),
        ("raventos", None): dict(noise_var=0.25),
        ("mqar", None): dict(_SEQUENCES, vocab=64, length=16, width=32, steps=2000),
        ("mqar", "transformer"): dict(embed_std=0.5),
        ("bursty", None): dict(_SEQUENCES, dim=16, examples=4, labels=8, width=32),
        ("markov", None): dict(_SEQUENCES, length=32, width=16),
        ("markov", "transformer"): dict(embed_std=0.5),
        ("hcg", None): dict(
            inputs=4,
            examples=4,
            class_size=2,
            id_pool=10,
            ood_pool=6,
            batch=16,
            steps=60_000,
            lr=3.5e-3,
            decay=0.25,
            evals=20,
        ),
        ("hcg", "transformer"): dict(lr=2e-3, init_scale=0.6, embed_std=0.1, readout_std=0.2),
        ("hcg", "mamba"): dict(lr=2e-3),
    },
    "small": {
        (None, None): dict(_MUON, band_step=5, batch=32, steps=4000, lr=3.5e-3, layers=2, width=32),
        (None, "transformer"): _SMALL_TRANSFORMER,
        (None, "mamba"): dict(state=4),
        (None, "mamba2"): dict(state=16, heads=4),
        (None, "deltanet"): dict(heads=2, mlp_ratio=2),
        (None, "hybrid"): _HYBRID,
        (None, "linear-attention"): _BARE,
        (None, "mlp"): dict(width=128),
        ("cap-mlp", None): dict(dim=3),
        ("garg", None): dict(_GARG, curriculum=150, batch=16, steps=12_000, width=48),
        ("raventos", None): dict(_RAVENTOS, steps=12_000),
        ("mqar", None): dict(_SEQUENCES, width=64, steps=8000),
        ("mqar", "transformer"): dict(embed_std=0.5),
        ("bursty", None): dict(_BURSTY, **_SEQUENCES, width=64, steps=12_000),
        ("markov", None): dict(_SEQUENCES, length=100, width=16),
        ("markov", "transformer"): dict(embed_std=0.5),
        ("hcg", None): dict(
            _GUIDANCE, queries=8, prefix_weight=1 / 8, batch=64, steps=32_000, lr=4e-3, weight_decay=0.03, evals=10
        ),
        ("hcg", "transformer"): dict(
            layers=3, heads=4, local_layers=2, init_scale=0.6, embed_std=0.1, readout_std=0.1, steps=12_000, decay=0.2
        ),
        ("hcg", "mamba"): dict(_RECURRENT_GUIDANCE, conv=16, state=8),
        ("hcg", "lstm"): _RECURRENT_GUIDANCE,
        ("hcg", "gru"): dict(_RECURRENT_GUIDANCE, lr=2e-3),
    },
    "paper": {
        (None, None): dict(band_step=5),
        (None, "transformer"): dict(
            dropout=0.1, embed_dropout=False, test_dropout=True, qkv_bias=False, read_in="torch"
        ),
        (None, "mamba"): dict(layers=2),
        (None, "mamba2"): dict(layers=2),
        (None, "deltanet"): dict(layers=2),
        (None, "lstm"): dict(layers=2),
        (None, "gru"): dict(layers=2),
        (None, "hybrid"): dict(layers=4),
        (None, "linear-attention"): _BARE,
        (None, "mlp"): dict(layers=4, width=256),
        ("cap-mlp", None): dict(dim=3),
        ("garg", None): dict(_GARG, curriculum=2000, batch=64, steps=500_000, lr=1e-4, weight_decay=0.0),
        ("garg", "transformer"): dict(_GPT2, layers=12, width=256, read_out="torch"),
        ("raventos", None): dict(
            _RAVENTOS, batch=256, steps=500_000, lr=1e-3, weight_decay=0.0, warmup=250_000, schedule="linear"
        ),
        ("raventos", "transformer"): dict(_GPT2, layers=8, heads=2, read_in="plain"),
        ("hcg", None): dict(
            _GUIDANCE,
            batch=16,
            steps=768 * 1024,
            warmup=64 * 1024,
            schedule="inverse-sqrt",
            weight_decay=5e-4,
            lr=1e-3,
            evals=48,
            read_in="torch",
            read_out="torch",
            direct_input=True,
        ),
        ("hcg", "transformer"): dict(_GPT2, layers=8, heads=2, lr=2e-4),
        ("hcg", "mamba"): dict(lr=5e-4, block="bare"),
        ("mqar", None): dict(_SEQUENCES, heads=1, lr=1e-3, weight_decay=0.1, steps=50_000),
        ("bursty", None): dict(_BURSTY, **_SEQUENCES, heads=1),
        ("markov", None): dict(_SEQUENCES, length=100, width=16, heads=1, batch=64, lr=1e-3),
        **{(task, "transformer"): _GPT2 for task in ("mqar", "bursty", "markov")},
    },
}


def preset_values(preset: str, task: str, model: str) -> dict[str, Value]:
    """Returns a preset's values for one task and model. They may include settings that neither of the two has."""
    # On the regression tasks, waiting for a previous-token head to form only costs time, so the small presets start
    # with one. On other tasks, that wait may be what the experiment measures.
    values: dict[str, Value] = {"first_head": "previous"} if task in _REGRESSION_TASKS and preset != "paper" else {}
    for (layer_task, layer_model), layer in _LAYERS[preset].items():
        if layer_task in (None, task) and layer_model in (None, model):
            values |= layer
    return values

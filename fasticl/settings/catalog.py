"""Every built-in setting, task, model and optimiser by name.

A preset gives most settings their values. The default given here serves where it gives none, and stands in for a
setting that is newer than a run folder.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from fasticl.errors import SettingsError
from fasticl.settings.setting import Setting, Value, format_value, normalise_name, option_name, times_of

_BIG = 2**31 - 1

TASKS = {
    "cap": "fasticl.tasks.cap:CapRegression",
    "cap-classify": "fasticl.tasks.cap:CapClassification",
    "cap-mlp": "fasticl.tasks.cap:CapNetwork",
    "cap-inputs": "fasticl.tasks.cap:CapInputs",
    "garg": "fasticl.tasks.gaussian:Garg",
    "raventos": "fasticl.tasks.gaussian:Raventos",
    "hcg": "fasticl.tasks.hcg:Guidance",
    "mqar": "fasticl.tasks.recall:Recall",
    "bursty": "fasticl.tasks.bursty:Bursty",
    "markov": "fasticl.tasks.markov:Markov",
}
MODELS = {
    "transformer": "fasticl.models.transformer:Transformer",
    "mamba": "fasticl.models.mamba:MambaModel",
    "mamba2": "fasticl.models.mamba2:Mamba2Model",
    "deltanet": "fasticl.models.deltanet:DeltaNetModel",
    "lstm": "fasticl.models.recurrent:LstmModel",
    "gru": "fasticl.models.recurrent:GruModel",
    "hybrid": "fasticl.models.hybrid:Hybrid",
    "linear-attention": "fasticl.models.linear_attention:BareLinearAttention",
    "mlp": "fasticl.models.mlp:Mlp",
}
OPTIMISERS = {
    "adamw": "fasticl.optimisers.adamw:AdamW",
    "muon": "fasticl.optimisers.muon:Muon",
    "sgd": "fasticl.optimisers.sgd:Sgd",
}
BOUNDARY_AXES = ("phi", "n")  # without --along. --refine takes the first
PRESETS = ("laptop", "small", "paper")
BACKENDS = ("auto", "reference", "triton", "cpu", "plain")
PRECISIONS = ("bf16", "fp32")
EXECUTORS = ("local", "ray", "slurm")

REGRESSION = (
    Setting("phi", "real", 180.0, "Half-angle of the training cap, in degrees.", 0, 180, open_low=True),
    Setting("n", "pool", math.inf, "Tasks in the training pool; inf draws a fresh one for every prompt.", 1, _BIG),
    Setting("dim", "count", 10, "Dimension of the inputs.", 2, 2048),
    Setting("examples", "count", 50, "Examples in a prompt (K, for hcg).", 1, 4096),
    Setting("noise_var", "real", 0.0, "Variance of the label noise.", 0, 1e6),
    Setting("joint_tokens", "switch", False, "Each x shares a token with its y, and only the last x is a query."),
    Setting("spectrum", "text", "flat", "Variances of the inputs' coordinates: flat, power:A, or like 4/3/2/1."),
    Setting("band_step", "count", 15, "cap tasks: degrees between the starts of the test bands.", 1, 175),
    Setting("separate_y", "switch", False, "raventos, garg: give y a coordinate that x does not use."),
    Setting("pole_only", "switch", False, "cap: zero the inputs off the pole in training, labels unchanged."),
    Setting("spheres", "count", 1, "cap-mlp: all weights on 1 sphere, or the layers on 2.", 1, 2),
    Setting("function", "choice", "linear", "garg: the function class.", choices=("linear", "sparse", "relu", "tree")),
    Setting("sparsity", "count", 3, "garg: non-zero weights of a sparse task.", 1, 4096),
    Setting("task_hidden", "count", 100, "garg: hidden units of a relu task.", 1, 4096),
    Setting("tree_depth", "count", 4, "garg: depth of a tree task.", 1, 12),
    Setting("curriculum", "count", 0, "garg: steps between rises in dimension and length; 0 for none.", 0, _BIG),
)
GUIDANCE = (
    Setting("inputs", "count", 5, "Size of the input space; there are 2^inputs hypotheses.", 1, 12),
    Setting("class_size", "span", 8, "Hypotheses in a training class: one size, or mixed sizes like 7-9.", 1, 64),
    Setting("test_sizes", "span", 0, "Class sizes to test, like 2-14; 0 for 1 up to --rows.", 0, 64),
    Setting("rows", "count", 0, "Rows of the prefix (L); 0 for the largest class.", 0, 64),
    Setting("id_pool", "count", 16, "Hypotheses in the in-distribution pool.", 1, 4096),
    Setting("ood_pool", "count", 16, "Hypotheses in the out-of-distribution pool; 0 for no such tests.", 0, 4096),
    Setting("train_classes", "pool", math.inf, "Training classes; inf for all that are left, up to 12,358.", 1, 10**6),
    Setting("test_classes", "count", 512, "Most test classes of a size.", 1, 10**5),
    Setting("test_share", "real", 0.25, "Largest share of a trained size's classes that is held out.", 0, 0.9),
    Setting("named_blanks", "switch", False, "A row with no hypothesis keeps its index token."),
    Setting("sampling", "choice", "iid", "Training examples: i.i.d., or teaching sets.", choices=("iid", "opt-t")),
    Setting("disparity", "real", 1.0, "Likeliest input over the least likely, in training.", 1, 1e6),
    Setting("prefix", "switch", True, "List the class before the examples."),
    Setting(
        "loss_on", "choice", "all", "Tokens in the loss.", choices=("all", "context", "labels", "index", "unindexed")
    ),
    Setting("prefix_weight", "real", 1.0, "Weight in the loss of a token of the prefix, against any other.", 0, 1e3),
    Setting("queries", "count", 1, "Training prompts in a row that share one prefix, which is worked out once.", 1, 64),
)
SEQUENCES = (
    Setting("vocab", "count", 8192, "mqar: size of the vocabulary.", 4, 2**20),
    Setting("pairs", "count", 4, "mqar: keys with their values.", 1, 1024),
    Setting("length", "count", 64, "mqar, markov: tokens in a prompt.", 2, 8192),
    Setting("states", "count", 3, "markov: states of a chain.", 2, 256),
    Setting("labels", "count", 32, "bursty: labels, which its n classes share.", 2, 4096),
    Setting("burst", "count", 2, "bursty: items of each class in a prompt; 0 for independent items.", 0, 4096),
    Setting("scatter", "real", 0.1, "bursty: spread within a class.", 0, 1e3),
    Setting("zipf", "real", 0.0, "bursty: the class of rank r has a weight of r to minus this.", 0, 10),
)
MODEL = (
    Setting("layers", "count", 10, "Layers.", 1, 256),
    Setting(
        "blocks",
        "pattern",
        "mamba+attention",
        "hybrid, which it implies: a pattern of attention, mamba, mamba2, deltanet, lstm and gru, up to --layers.",
        choices=("attention", "mamba", "mamba2", "deltanet", "lstm", "gru"),
    ),
    Setting("width", "count", 128, "Width of the residual stream.", 1, 8192),
    Setting("heads", "count", 8, "transformer, deltanet, mamba2, linear-attention: heads.", 1, 8192),
    Setting("rank", "count", 0, "linear-attention: of a head's queries and keys; 0 for the tokens' size.", 0, 8192),
    Setting("mlp_ratio", "count", 4, "transformer, deltanet: the MLP's units over the width; 0 for no MLP.", 0, 64),
    Setting("dropout", "real", 0.0, "transformer: on embeddings, attention and both branches.", 0, 0.99),
    Setting("embed_dropout", "switch", True, "transformer: dropout acts on the embeddings too."),
    Setting("test_dropout", "switch", False, "transformer: attention's dropout stays on in tests."),
    Setting("activation", "choice", "relu", "transformer: of the MLP.", choices=("relu", "gelu", "swiglu")),
    Setting(
        "positions",
        "choice",
        "learned",
        "transformer: how it knows where a token is.",
        choices=("learned", "sinusoidal", "rope", "alibi", "alibi-geometric", "none"),
    ),
    Setting("local_layers", "count", 0, "transformer: the first this many layers favour nearby tokens.", 0, 256),
    Setting("norm", "choice", "layer", "transformer: before each branch.", choices=("layer", "rms", "none")),
    Setting("attention", "choice", "softmax", "transformer: linear is by elu + 1.", choices=("softmax", "linear")),
    Setting("qkv_bias", "switch", True, "transformer: a bias on queries, keys and values."),
    Setting(
        "init", "choice", "fixed", "transformer: std is init-scale, or that over √fan-in.", choices=("fixed", "fan-in")
    ),
    Setting("init_scale", "real", 0.02, "transformer, linear-attention: scale of the initial matrices.", 0, 1e3),
    Setting("embed_std", "real", 0.02, "transformer: initial std of position and token embeddings.", 0, 1e3),
    Setting("readout_std", "real", 0.02, "transformer: initial std of the read-out.", 0, 1e3),
    Setting("scale_residuals", "switch", False, "transformer: branches' last matrices start 1/√(2·layers) smaller."),
    Setting(
        "first_head",
        "choice",
        "random",
        "transformer: previous starts it looking one token back.",
        choices=("random", "previous"),
    ),
    Setting("read_in", "choice", "plain", "Not lstm or gru: torch is a default nn.Linear.", choices=("plain", "torch")),
    Setting("read_out", "choice", "plain", "torch is a default nn.Linear.", choices=("plain", "torch")),
    Setting("direct_input", "switch", False, "lstm, gru: the first layer reads the tokens, with no embedding."),
    Setting("state", "count", 16, "mamba, mamba2: state size.", 1, 128),
    Setting("conv", "count", 4, "mamba, mamba2, deltanet: width of the convolution.", 1, 16),
    Setting("expand", "count", 2, "mamba, mamba2: channels of the mixer, over the width.", 1, 16),
    Setting("block", "choice", "residual", "mamba, mamba2: bare has only the mixers.", choices=("residual", "bare")),
)
OPTIMISER = (
    Setting("beta1", "real", 0.9, "AdamW's first beta, and Muon's momentum.", 0, 0.999999),
    Setting("beta2", "real", 0.999, "AdamW's second beta.", 0, 0.999999),
    Setting("eps", "real", 1e-8, "AdamW's epsilon.", 1e-30, 1e3),
    Setting("weight_decay", "real", 0.01, "Decoupled weight decay, on every trained parameter.", 0, 1e3),
    Setting("clip", "real", 0.0, "Largest gradient norm of a model; 0 for no clipping.", 0, 1e30),
)
TRAINING = (
    Setting("seed", "count", 0, "Seeds by value; see also --seeds.", 0, _BIG),
    Setting("steps", "count", 58_000, "Training steps.", 1, 10**8),
    Setting("batch", "count", 128, "Prompts in a step.", 1, 2**20),
    Setting(
        "optimiser",
        "choice",
        "adamw",
        "muon takes the hidden matrices, and AdamW the rest; sgd has no momentum.",
        choices=(*OPTIMISERS,),
    ),
    Setting("lr", "real", 3e-4, "Peak learning rate.", 0, 1e30, open_low=True),
    *OPTIMISER,
    Setting("warmup", "count", 0, "Steps of linear warm-up.", 0, 10**8),
    Setting(
        "schedule", "choice", "constant", "After warm-up.", choices=("constant", "linear", "cosine", "inverse-sqrt")
    ),
    Setting("decay", "real", 0.5, "Final share of the steps that linear and cosine decay over.", 0, 1, open_low=True),
    Setting("test_prompts", "count", 512, "Prompts in each test.", 2, 2**20),
    Setting(
        "evals", "times", 1, "Tests during training: K evenly spaced, or log:K. The last is at the end.", 1, 10_000
    ),
    Setting("snapshots", "text", "", "Keep the weights at these steps (100,1000), or at K log-spaced ones (log:K)."),
)
TRAIN_PROMPTS = Setting("train_prompts", "pool", math.inf, "Train on these same prompts again and again.", 1, _BIG)

GROUPS = {
    "Regression tasks": REGRESSION,
    "Hypothesis-class guidance": GUIDANCE,
    "Recall, bursts and chains": SEQUENCES,
    "Model": MODEL,
    "Training": (*TRAINING, TRAIN_PROMPTS),
}
SETTINGS = {setting.name: setting for group in GROUPS.values() for setting in group}
SEEDS = Setting("seeds", "count", 1, "Train every cell with seeds 0 to K-1.", 1, 10**6)
LAYOUT_ARGUMENTS = ("features", "vocabulary", "outputs", "tokens")  # of a user's model: filled in from the task


class Requirement(NamedTuple):
    holds: Callable[[Mapping[str, Any]], bool]  # of a cell's built-in settings, and `symbols`: are its tokens integers
    words: str


def _is(name: str, *values: Value) -> Requirement:
    return Requirement(
        lambda cell: cell[name] in values, f"{option_name(name)} is {' or '.join(map(format_value, values))}"
    )


def _above_zero(name: str) -> Requirement:
    return Requirement(lambda cell: cell[name] > 0, f"{option_name(name)} is above 0")


def _has_block(*kinds: str) -> Requirement:
    return Requirement(
        lambda cell: "blocks" not in cell or not set(kinds).isdisjoint(cell["blocks"].split("+")),
        f"--blocks has {' or '.join(kinds)}",
    )


# The settings that have an effect only in some cells.
ACTS_IF = {
    "decay": _is("schedule", "linear", "cosine"),
    **dict.fromkeys(("beta1", "beta2", "eps"), _is("optimiser", "adamw", "muon")),
    "separate_y": Requirement(lambda cell: not cell.get("joint_tokens"), "--joint-tokens is off"),
    **dict.fromkeys(
        ("curriculum", "queries"),
        Requirement(lambda cell: cell.get("train_prompts", math.inf) == math.inf, "--train-prompts is inf"),
    ),
    "sparsity": _is("function", "sparse"),
    "task_hidden": _is("function", "relu"),
    "tree_depth": _is("function", "tree"),
    "disparity": _is("sampling", "iid"),
    "named_blanks": _is("prefix", True),
    "prefix_weight": _is("loss_on", "all", "unindexed"),
    "heads": _has_block("attention", "mamba2", "deltanet"),
    "mlp_ratio": _has_block("attention", "deltanet"),
    "conv": _has_block("mamba", "mamba2", "deltanet"),
    **dict.fromkeys(("state", "expand"), _has_block("mamba", "mamba2")),
    "embed_dropout": _above_zero("dropout"),
    "test_dropout": _above_zero("dropout"),
    "activation": _above_zero("mlp_ratio"),
    "first_head": _is("positions", "learned"),
    "readout_std": _is("read_out", "plain"),
    "embed_std": Requirement(
        lambda cell: cell["positions"] == "learned" or (cell["symbols"] and cell["read_in"] == "plain"),
        "the model has a table of positions or of tokens",
    ),
}
# Settings that only make a test more or less thorough, each with the way to pick the most thorough of its values.
THOROUGHNESS: dict[str, Callable[..., Any]] = {
    "band_step": min,
    "test_prompts": max,
    "evals": partial(max, key=times_of),
}
ALIASES = {"num_tasks": "n", "optimizer": "optimiser"}
EVALUATION_ALIASES = {"noise_var": "test_noise_var", "pole_only": "test_pole_only"}
BASELINES = ("least_squares", "ridge", "dmmse", "bayes", "in_cap_bound")

# What `fasticl eval` can ask of a stored regression model.
EVALUATION_SETTINGS = (
    Setting("delta", "real", 0.0, "Angles from the pole at which test bands start.", 0, 180, open_high=True),
    Setting("band_width", "real", 5.0, "Width of a test band, in degrees.", 0, 180, open_low=True),
    Setting(
        "tasks",
        "choice",
        "fresh",
        "In place of bands: fresh training-like tasks, or the pool's.",
        choices=("fresh", "pool"),
    ),
    Setting("arc", "real", 0.0, "In place of bands: places from 0 to 1 on great circles between pool tasks.", 0, 1),
    Setting("radius", "real", 1.0, "Scale of the test tasks.", 0, 1e6),
    Setting("test_noise_var", "real", 0.0, "Variance of the test labels' noise; by default, as in training.", 0, 1e6),
    Setting("test_pole_only", "switch", False, "Zero the test inputs off the pole, labels unchanged."),
    Setting("context", "count", 0, "Examples seen before the query; by default, all but the query.", 0, 4095),
)


def inactive_settings(built_in: Mapping[str, Any], symbols: bool) -> list[str]:
    """Those of a cell's built-in settings that have no effect on it."""
    cell = {**built_in, "symbols": symbols}
    return [name for name, condition in ACTS_IF.items() if name in built_in and not condition.holds(cell)]


def planted_pairs(width: int, heads: int) -> int:
    """How many pairs of coordinates `--first-head previous` has room for."""
    return min(width // heads, width // 4, 8) // 2


def without_defaults(settings: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in settings.items() if name not in SETTINGS or value != SETTINGS[name].default}


def _standard_spelling(name: str) -> str:
    name = normalise_name(name).replace("-", "_")
    return ALIASES.get(name, name)


def canonical(settings: Mapping[str, Any], known: Iterable[str] = SETTINGS) -> dict[str, Any]:
    """The same settings under their `known` names, whatever their case, dashes or aliases."""
    exact = set(known)
    by_spelling = {_standard_spelling(name): name for name in sorted(exact)}
    named: dict[str, Any] = {}
    for given, value in settings.items():
        name = given.replace("-", "_")
        if name not in exact:
            name = by_spelling.get(_standard_spelling(name), name)
        if name in named:
            raise SettingsError(f"{option_name(name)} is given twice, under two spellings. Keep one.")
        named[name] = value
    return named

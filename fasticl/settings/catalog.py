"""The catalog: every built-in setting, task, model and optimiser, by name.

A preset gives most settings their values. The default here applies where the preset gives none. It is also assumed for
the cells of a run folder that was written before the setting existed.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from fasticl.errors import SettingsError
from fasticl.settings.setting import Setting, Value, format_value, normalise_name, option_name, times_of

_BIG = 2**31 - 1

# Classes are given by import path, so that reading the catalog does not import torch.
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
BOUNDARY_AXES = ("phi", "n")  # the defaults of --along; --refine uses the first
DEFAULT_PRESET = "laptop"  # on every machine, so that one command always means one experiment
PRESETS = ("laptop", "small", "paper")
BACKENDS = ("auto", "reference", "triton", "cpu", "plain")
PRECISIONS = ("bf16", "fp32")
EXECUTORS = ("local", "ray", "slurm")

# fmt: off
REGRESSION = (
    Setting("phi", "real", 180.0, low=0, high=180, open_low=True,
        help="The half-angle of the cap of the sphere that training tasks are drawn from, in degrees. 180 is the "
             "whole sphere. Applies to the cap tasks."),
    Setting("n", "pool", math.inf, low=1, high=_BIG,
        help="The number of tasks in the training pool (classes for bursty, chains for markov). With inf, every "
             "prompt has a fresh one."),
    Setting("dim", "count", 10, low=2, high=2048,
        help="The dimension of the inputs."),
    Setting("examples", "count", 50, low=1, high=4096,
        help="The number of examples in a prompt. For hcg, this is the paper's K."),
    Setting("noise_var", "real", 0.0, low=0, high=1e6,
        help="The variance of the Gaussian noise on the labels."),
    Setting("joint_tokens", "switch", False,
        help="Put each x in one token with its y, instead of alternating them. Only the last x is then a query."),
    Setting("spectrum", "text", "flat",
        help="The variances of the input's coordinates: flat, a list such as 4/3/2/1, or power:A for 1/k^A in "
             "coordinate k."),
    Setting("band_step", "count", 15, low=1, high=175,
        help="The spacing, in degrees, of the bands of the sphere on which a model is evaluated. Applies to the cap "
             "tasks."),
    Setting("separate_y", "switch", False,
        help="Give y a coordinate of the token that x does not use. Applies to raventos and garg."),
    Setting("pole_only", "switch", False,
        help="In training, zero every coordinate of x except the one along the pole. The labels stay unchanged. "
             "Applies to cap."),
    Setting("spheres", "count", 1, low=1, high=2,
        help="With 1, all the weights of a task's network form one vector on a cap. With 2, each layer has its own "
             "cap. Applies to cap-mlp."),
    Setting("function", "choice", "linear", choices=("linear", "sparse", "relu", "tree"),
        help="The class of functions to learn: linear, sparse linear, two-layer ReLU networks or decision trees. "
             "Applies to garg."),
    Setting("sparsity", "count", 3, low=1, high=4096,
        help="The number of non-zero weights of a sparse function. Applies to garg."),
    Setting("task_hidden", "count", 100, low=1, high=4096,
        help="The number of hidden units of a relu function. Applies to garg."),
    Setting("tree_depth", "count", 4, low=1, high=12,
        help="The depth of a decision tree. Applies to garg."),
    Setting("curriculum", "count", 0, low=0, high=_BIG,
        help="The number of steps in each stage of a curriculum that raises the dimension and the prompt length, or 0 "
             "for no curriculum. Applies to garg."),
)
GUIDANCE = (
    Setting("inputs", "count", 5, low=1, high=12,
        help="The number of possible inputs. A hypothesis labels each one 0 or 1, so there are 2^inputs hypotheses."),
    Setting("class_size", "span", 8, low=1, high=64,
        help="The number of hypotheses in a training class: one size, or mixed sizes such as 7-9."),
    Setting("test_sizes", "span", 0, low=0, high=64,
        help="The class sizes to evaluate, such as 2-14. 0 means every size from 1 to --rows."),
    Setting("rows", "count", 0, low=0, high=64,
        help="The number of rows in the prefix, each of which can list one hypothesis (the paper's L). 0 means the "
             "size of the largest class."),
    Setting("id_pool", "count", 16, low=1, high=4096,
        help="The number of hypotheses in the in-distribution pool, which the training classes are drawn from."),
    Setting("ood_pool", "count", 16, low=0, high=4096,
        help="The number of hypotheses in the out-of-distribution pool. With 0, models are evaluated only in "
             "distribution."),
    Setting("train_classes", "pool", math.inf, low=1, high=10**6,
        help="The number of training classes. inf means all the classes that are not held out, up to 12,358."),
    Setting("test_classes", "count", 512, low=1, high=10**5,
        help="The largest number of test classes of each size."),
    Setting("test_share", "real", 0.25, low=0, high=0.9,
        help="The largest fraction of the classes of each trained size that is held out for evaluation."),
    Setting("named_blanks", "switch", False,
        help="Keep the index token in a row of the prefix that holds no hypothesis."),
    Setting("sampling", "choice", "iid", choices=("iid", "opt-t"),
        help="How training examples are chosen: iid draws them independently, and opt-t uses a smallest set that "
             "identifies the hypothesis."),
    Setting("disparity", "real", 1.0, low=1, high=1e6,
        help="The probability of the likeliest training input, divided by that of the least likely. 1 makes the "
             "inputs uniform."),
    Setting("prefix", "switch", True,
        help="Start each prompt with a prefix that lists the hypothesis class."),
    Setting("loss_on", "choice", "all", choices=("all", "context", "labels", "index", "unindexed"),
        help="The tokens in the training loss: all, context (those after the prefix), labels (the labels and the "
             "index), index (the index alone) or unindexed (all but the final index)."),
    Setting("prefix_weight", "real", 1.0, low=0, high=1e3,
        help="The weight of each prefix token in the loss. The other tokens have a weight of 1."),
    Setting("queries", "count", 1, low=1, high=64,
        help="The number of consecutive training prompts that share one prefix, which then needs to be computed only "
             "once."),
)
SEQUENCES = (
    Setting("vocab", "count", 8192, low=4, high=2**20,
        help="The size of the vocabulary. Applies to mqar."),
    Setting("pairs", "count", 4, low=1, high=1024,
        help="The number of key-value pairs in a prompt. Applies to mqar."),
    Setting("length", "count", 64, low=2, high=8192,
        help="The number of tokens in a prompt. Applies to mqar and markov."),
    Setting("states", "count", 3, low=2, high=256,
        help="The number of states of each Markov chain. Applies to markov."),
    Setting("labels", "count", 32, low=2, high=4096,
        help="The number of labels, which the --n classes share. Applies to bursty."),
    Setting("burst", "count", 2, low=0, high=4096,
        help="How often each class of a prompt occurs in it. With 0, every item's class is drawn independently. "
             "Applies to bursty."),
    Setting("scatter", "real", 0.1, low=0, high=1e3,
        help="The standard deviation of the items within a class, relative to that of the class means. Applies to "
             "bursty."),
    Setting("zipf", "real", 0.0, low=0, high=10,
        help="The exponent A of the class frequencies: the class of rank r has a weight of 1/r^A. 0 makes them "
             "uniform. Applies to bursty."),
)
MODEL = (
    Setting("layers", "count", 10, low=1, high=256,
        help="The number of layers."),
    Setting("blocks", "pattern", "mamba+attention", choices=("attention", "mamba", "mamba2", "deltanet", "lstm", "gru"),
        help="The layers of a hybrid model, such as mamba+attention. Choose from attention, mamba, mamba2, deltanet, "
             "lstm and gru. The pattern repeats to fill --layers. This setting implies --model hybrid."),
    Setting("width", "count", 128, low=1, high=8192,
        help="The width of the residual stream or the hidden layers."),
    Setting("heads", "count", 8, low=1, high=8192,
        help="The number of heads in each layer. Applies to transformer, deltanet, mamba2, linear-attention and "
             "hybrid."),
    Setting("rank", "count", 0, low=0, high=8192,
        help="The size of each head's queries and keys. 0 means the size of a token. Applies to linear-attention."),
    Setting("mlp_ratio", "count", 4, low=0, high=64,
        help="The MLP's hidden size as a multiple of the width, or 0 for no MLP. Applies to transformer, deltanet and "
             "hybrid."),
    Setting("dropout", "real", 0.0, low=0, high=0.99,
        help="The dropout probability on the embeddings, the attention weights and both residual branches. Applies to "
             "transformer."),
    Setting("embed_dropout", "switch", True,
        help="Apply dropout to the embeddings too. Applies to transformer."),
    Setting("test_dropout", "switch", False,
        help="Keep dropout on the attention weights switched on during evaluation. Applies to transformer."),
    Setting("activation", "choice", "relu", choices=("relu", "gelu", "swiglu"),
        help="The activation function of the MLP. Applies to transformer."),
    Setting("positions", "choice", "learned",
        choices=("learned", "sinusoidal", "rope", "alibi", "alibi-geometric", "none"),
        help="The position encoding. With learned, a model cannot read prompts that are longer than its training "
             "prompts. Applies to transformer and hybrid."),
    Setting("local_layers", "count", 0, low=0, high=256,
        help="The number of initial layers whose attention is biased toward nearby tokens. Applies to transformer."),
    Setting("norm", "choice", "layer", choices=("layer", "rms", "none"),
        help="The normalisation before each residual branch: LayerNorm, RMSNorm or none. Applies to transformer."),
    Setting("attention", "choice", "softmax", choices=("softmax", "linear"),
        help="The kind of attention: softmax, or linear attention with the feature map elu + 1. Applies to "
             "transformer."),
    Setting("qkv_bias", "switch", True,
        help="Add a bias to the queries, keys and values. Applies to transformer."),
    Setting("init", "choice", "fixed", choices=("fixed", "fan-in"),
        help="The initial standard deviation of the weight matrices: --init-scale with fixed, or --init-scale / "
             "√fan-in with fan-in. Applies to transformer."),
    Setting("init_scale", "real", 0.02, low=0, high=1e3,
        help="The scale of the initial weight matrices. Applies to transformer (see --init) and linear-attention."),
    Setting("embed_std", "real", 0.02, low=0, high=1e3,
        help="The initial standard deviation of the position and token embeddings. Applies to transformer and hybrid."),
    Setting("readout_std", "real", 0.02, low=0, high=1e3,
        help="The initial standard deviation of the final linear layer. Applies to transformer."),
    Setting("scale_residuals", "switch", False,
        help="Multiply the initial last matrix of each residual branch by 1/√(2·layers), as GPT-2 does. Applies to "
             "transformer."),
    Setting("first_head", "choice", "random", choices=("random", "previous"),
        help="How the first attention head is initialised: at random, or to attend to the previous token. Applies to "
             "transformer."),
    Setting("read_in", "choice", "plain", choices=("plain", "torch"),
        help="The layer that maps a token to the width: plain has the model's own initialisation, and torch is a "
             "default nn.Linear. Applies to transformer, mamba, mamba2, deltanet and hybrid."),
    Setting("read_out", "choice", "plain", choices=("plain", "torch"),
        help="The final linear layer: plain has the model's own initialisation, and torch is a default nn.Linear."),
    Setting("direct_input", "switch", False,
        help="Feed the tokens straight to the first recurrent layer, with no embedding. Applies to lstm and gru."),
    Setting("state", "count", 16, low=1, high=128,
        help="The size of each channel's state. Applies to mamba, mamba2 and hybrid."),
    Setting("conv", "count", 4, low=1, high=16,
        help="The kernel size of the causal convolution. Applies to mamba, mamba2, deltanet and hybrid."),
    Setting("expand", "count", 2, low=1, high=16,
        help="The number of channels in a Mamba mixer, as a multiple of the width. Applies to mamba, mamba2 and "
             "hybrid."),
    Setting("block", "choice", "residual", choices=("residual", "bare"),
        help="With residual, each mixer is in a pre-norm residual block. With bare, the mixers are stacked with no "
             "norm or residual connection. Applies to mamba and mamba2."),
)
OPTIMISER = (
    Setting("beta1", "real", 0.9, low=0, high=0.999999,
        help="AdamW's first beta, which is also Muon's momentum."),
    Setting("beta2", "real", 0.999, low=0, high=0.999999,
        help="AdamW's second beta."),
    Setting("eps", "real", 1e-8, low=1e-30, high=1e3,
        help="AdamW's epsilon."),
    Setting("weight_decay", "real", 0.01, low=0, high=1e3,
        help="The decoupled weight decay, which acts on every trained parameter."),
    Setting("clip", "real", 0.0, low=0, high=1e30,
        help="Clip each model's gradient norm at this value. 0 turns clipping off."),
)
TRAINING = (
    Setting("seed", "count", 0, low=0, high=_BIG,
        help="The seeds to train, such as 10,11. For seeds 0 to K-1, give --seeds K instead."),
    Setting("steps", "count", 58_000, low=1, high=10**8,
        help="The number of training steps."),
    Setting("batch", "count", 128, low=1, high=2**20,
        help="The number of prompts in each training step."),
    Setting("optimiser", "choice", "adamw", choices=(*OPTIMISERS,),
        other_choices="You can also name a class, as in torch.optim.RMSprop or file.py:Name.",
        help="The optimiser. muon uses Muon for the matrices between hidden layers, and AdamW for the other "
             "parameters. sgd has no momentum. You can also name one of PyTorch's, as in torch.optim.RMSprop, or your "
             "own as file.py:Name."),
    Setting("lr", "real", 3e-4, low=0, high=1e30, open_low=True,
        help="The peak learning rate."),
    *OPTIMISER,
    Setting("warmup", "count", 0, low=0, high=10**8,
        help="The number of steps over which the learning rate rises linearly to --lr."),
    Setting("schedule", "choice", "constant", choices=("constant", "linear", "cosine", "inverse-sqrt"),
        help="The learning rate schedule after the warm-up."),
    Setting("decay", "real", 0.5, low=0, high=1, open_low=True,
        help="The final fraction of the steps over which the learning rate falls toward zero."),
    Setting("test_prompts", "count", 512, low=2, high=2**20,
        help="The number of test prompts for each evaluation condition."),
    Setting("evals", "times", 1, low=1, high=10_000,
        help="How often to evaluate during training: K times at evenly spaced steps, or log:K at log-spaced steps. "
             "The last evaluation is at the final step."),
    Setting("snapshots", "text", "",
        help="Keep the weights at these steps, such as 100,1000, or at K log-spaced steps with log:K."),
)
TRAIN_PROMPTS = Setting("train_prompts", "pool", math.inf, low=1, high=_BIG,
    help="Train on a fixed set of this many prompts. With inf, every step draws new prompts.")
SEEDS = Setting("seeds", "count", 1, low=1, high=10**6,
    help="Train every configuration with K seeds, numbered 0 to K-1.")
# fmt: on

# The sections of `--help` and of the manual's page of settings, by title.
GROUPS = {
    "Regression tasks": REGRESSION,
    "Hypothesis-class guidance": GUIDANCE,
    "Recall, bursts and chains": SEQUENCES,
    "Model": MODEL,
    "Training": (*TRAINING, TRAIN_PROMPTS),
}
SETTINGS = {setting.name: setting for group in GROUPS.values() for setting in group}
PYTORCH_OPTIMISER = "torch.optim."  # the start of the name of one of PyTorch's optimisers
# A user's optimiser receives these training settings if its constructor has them, and otherwise they have no effect.
OPTIMISER_ARGUMENTS = ("lr", "beta1", "beta2", "eps", "weight_decay")
# The constructor arguments of a user-defined model that fasticl fills in from the task.
LAYOUT_ARGUMENTS = ("features", "vocabulary", "outputs", "tokens")


class Requirement(NamedTuple):
    """A condition that a cell must meet for a setting to have any effect on it."""

    # Takes the cell's built-in settings, plus `symbols`, which says whether its tokens are integers.
    holds: Callable[[Mapping[str, Any]], bool]
    words: str  # the condition as a clause, such as "--dropout is above 0"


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


# The settings that have an effect only in some cells. In any other cell, the setting is inactive.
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
        "the model has an embedding table of positions or of tokens",
    ),
}
# The settings that only make evaluation more or less thorough. Each function picks the most thorough of a sweep.
THOROUGHNESS: dict[str, Callable[..., Any]] = {
    "band_step": min,
    "test_prompts": max,
    "evals": partial(max, key=times_of),
}
ALIASES = {"num_tasks": "n", "optimizer": "optimiser"}
EVALUATION_ALIASES = {"noise_var": "test_noise_var", "pole_only": "test_pole_only"}
BASELINES = ("least_squares", "ridge", "dmmse", "bayes", "in_cap_bound")

# The options of `fasticl eval` that define evaluation conditions for the regression tasks.
# fmt: off
EVALUATION_SETTINGS = (
    Setting("delta", "real", 0.0, low=0, high=180, open_high=True,
        help="Evaluate on bands of the sphere that start at these angles from the pole, in degrees."),
    Setting("band_width", "real", 5.0, low=0, high=180, open_low=True,
        help="The width of each evaluated band, in degrees."),
    Setting("tasks", "choice", "fresh", choices=("fresh", "pool"),
        help="Evaluate on fresh tasks from the training distribution, or on the tasks of the training pool, instead "
             "of on bands."),
    Setting("arc", "real", 0.0, low=0, high=1,
        help="Evaluate at this fraction, from 0 to 1, of the great circle between two tasks of the pool, instead of "
             "on bands."),
    Setting("radius", "real", 1.0, low=0, high=1e6,
        help="Multiply the weights of the evaluated tasks by this number."),
    Setting("test_noise_var", "real", 0.0, low=0, high=1e6,
        help="The variance of the noise on the labels of the test prompts. The default is the value in training."),
    Setting("test_pole_only", "switch", False,
        help="Zero every coordinate of the test inputs except the one along the pole. The labels stay unchanged."),
    Setting("context", "count", 0, low=0, high=4095,
        help="The number of examples before the query. The default is all the examples of a prompt except the query."),
)
# fmt: on


def inactive_settings(built_in: Mapping[str, Any], symbols: bool) -> list[str]:
    """Returns the names of a cell's built-in settings that have no effect on it.

    `symbols` says whether the cell's tokens are integers.
    """
    cell = {**built_in, "symbols": symbols}
    return [name for name, requirement in ACTS_IF.items() if name in built_in and not requirement.holds(cell)]


def planted_pairs(width: int, heads: int) -> int:
    """Returns how many sine and cosine pairs `--first-head previous` has room for. With 0, it has no effect."""
    return min(width // heads, width // 4, 8) // 2


def without_defaults(settings: Mapping[str, Value]) -> dict[str, Value]:
    """Drops the built-in settings that have their catalog default."""
    return {name: value for name, value in settings.items() if name not in SETTINGS or value != SETTINGS[name].default}


def _standard_spelling(name: str) -> str:
    name = normalise_name(name).replace("-", "_")
    return ALIASES.get(name, name)


def canonical(settings: Mapping[str, Any], known: Iterable[str] = SETTINGS) -> dict[str, Any]:
    """Returns the settings under their `known` names, whatever case, dashes or aliases they were given with.

    An unknown name is kept, so that the caller can report it.
    """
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

"""Compiles a model, and holds the result to eager PyTorch before it is used."""

import traceback
from functools import lru_cache

import torch

from fasticl.backends.compiler.emit import emit
from fasticl.backends.compiler.mixing import where_sequences_meet
from fasticl.backends.compiler.plan import plan
from fasticl.backends.compiler.recorder import RefusedError
from fasticl.backends.compiler.trace import trace
from fasticl.models.base import Model
from fasticl.models.check import SEED, STEP, Outcome, disagreement
from fasticl.tasks.prompts import Prompts
from fasticl.usercode.blame import users_line
from fasticl_kernels.cpu.build import BuildError
from fasticl_kernels.cpu.model import Kernel, Shape


def generate(model: Model) -> Shape:
    """The model's C++, neither built nor checked."""
    module = model.module()
    training, testing = (trace(model, module, training=mode) for mode in (True, False))
    return emit(plan(training), plan(testing), training.constants + testing.constants, model.layout, model.size)


@lru_cache(maxsize=256)
def compiled(model: Model) -> Shape | str:
    """The model's checked kernels, or why it has none."""
    if model.hidden_state:
        return model.hidden_state
    try:
        shape = generate(model)
        kernel = Kernel(shape)
    except BuildError as error:
        return str(error)
    except Exception as error:  # the module runs in eager PyTorch, so whatever this is, it is the compiler's to own
        what = str(error) if isinstance(error, RefusedError) else f"what it does ({error!r})".replace("\\n", " ")
        return f"the compiler does not cover {what}{users_line(traceback.extract_tb(error.__traceback__))}"

    def run(params: torch.Tensor, prompts: Prompts) -> Outcome:
        loss, grads = kernel.gradients(params, prompts.inputs, prompts.targets, None, SEED, STEP)
        return Outcome(loss, grads, kernel.predict(params, prompts.inputs, SEED, STEP))

    if differs := disagreement(model, run):
        return where_sequences_meet(model) or f"compiled, it differs from PyTorch in {differs}"
    return shape

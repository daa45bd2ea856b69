"""The compiler's entry point: generates the C++ of a model or a loss, and builds it."""

import traceback
from functools import lru_cache
from typing import NamedTuple

from fasticl.backends.compiler.emit import emit, emit_loss
from fasticl.backends.compiler.plan import plan
from fasticl.backends.compiler.recorder import RefusedError
from fasticl.backends.compiler.share import share_prefix
from fasticl.backends.compiler.statements import Sharing
from fasticl.backends.compiler.trace import trace, trace_loss
from fasticl.inspection.user_loss import UserLoss
from fasticl.stacking.model_spec import ModelSpec
from fasticl.usercode.tracebacks import user_code_location
from fasticl_kernels.cpu.build import BuildError
from fasticl_kernels.cpu.model import Kernel, LossCode, Shape


class Shared(NamedTuple):
    """The C++ that trains a model on prompts that are joined behind their prefix."""

    shape: Shape
    reads: int  # the number of leading reads that it computes once. Each query has its own copy of the others


def generate(model: ModelSpec, half_filled: bool = False) -> Shape:
    """Trace the model in training and in evaluation mode, and return its C++ without building it."""
    module = model.template()
    training, evaluation = (trace(model, module, training=mode) for mode in (True, False))
    programs, constants = [plan(each, half_filled) for each in (training, evaluation)], training.constants
    return emit(programs[0], programs[1], constants + evaluation.constants, model.layout, model.size, half_filled)


def generate_shared(model: ModelSpec, sharing: Sharing, half_filled: bool = False) -> Shared | None:
    """Return the C++ that trains the model on joined prompts, or None if separate prompts are about as fast."""
    if not (found := share_prefix(trace(model, model.template(), training=True), model.layout, sharing)):
        return None
    traced, shared_reads = found
    reads = range(traced.output.size // model.layout.outputs)
    layout = model.layout._replace(tokens=sharing.tokens, reads=reads, picks=False)
    return Shared(
        emit(plan(traced, half_filled), None, traced.constants, layout, model.size, half_filled), shared_reads
    )


@lru_cache(maxsize=256)
def compiled(model: ModelSpec, half_filled: bool) -> Shape | str:
    """Generate and build the model's kernels. If that fails, return a string that gives the reason."""
    if model.penalty_mixes_sequences:
        return "its penalty is not a mean over the sequences of the batch"
    try:
        shape = generate(model, half_filled)
        Kernel(shape)
    except Exception as error:
        return _why_not_compiled(error, "forward")
    return shape


@lru_cache(maxsize=256)
def compiled_loss(loss: UserLoss) -> LossCode | str:
    """Generate and build a user-defined loss. If that fails, return a string that gives the reason."""
    if loss.mixes_prompts:
        return "the task's loss depends on other prompts of the batch"
    try:
        traced = trace_loss(loss)
        code = emit_loss(plan(traced), traced.constants)
        code.library()
    except Exception as error:
        return _why_not_compiled(error, "loss")
    return code


def _why_not_compiled(error: Exception, method: str) -> str:
    """Explain an error. The code is known to run in eager PyTorch, so the cause is a limit of the compiler."""
    if isinstance(error, BuildError):
        return str(error)
    what = str(error) if isinstance(error, RefusedError) else f"what it does ({error!r})".replace("\\n", " ")
    return f"the compiler does not cover {what}{user_code_location(traceback.extract_tb(error.__traceback__), method)}"


cached_shared = lru_cache(maxsize=256)(generate_shared)

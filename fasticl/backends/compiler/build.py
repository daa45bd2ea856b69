"""The compiler's entry point: generates a model's C++ and builds it."""

import traceback
from functools import lru_cache

from fasticl.backends.compiler.emit import emit
from fasticl.backends.compiler.plan import plan
from fasticl.backends.compiler.recorder import RefusedError
from fasticl.backends.compiler.trace import trace
from fasticl.stacking.model_spec import ModelSpec
from fasticl.usercode.tracebacks import user_code_location
from fasticl_kernels.cpu.build import BuildError
from fasticl_kernels.cpu.model import Kernel, Shape


def generate(model: ModelSpec) -> Shape:
    """Trace the model in training and in evaluation mode, and return its C++ without building it."""
    module = model.template()
    training, evaluation = (trace(model, module, training=mode) for mode in (True, False))
    return emit(plan(training), plan(evaluation), training.constants + evaluation.constants, model.layout, model.size)


@lru_cache(maxsize=256)
def compiled(model: ModelSpec) -> Shape | str:
    """Generate and build the model's kernels. If that fails, return a string that gives the reason."""
    try:
        shape = generate(model)
        Kernel(shape)
    except BuildError as error:
        return str(error)
    except Exception as error:  # the module is known to run in eager PyTorch, so any error is the compiler's limit
        what = str(error) if isinstance(error, RefusedError) else f"what it does ({error!r})".replace("\\n", " ")
        return f"the compiler does not cover {what}{user_code_location(traceback.extract_tb(error.__traceback__))}"
    return shape

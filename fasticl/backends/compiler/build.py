"""Compiles a model to C++, and builds that."""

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
    """The model's C++, not yet built."""
    module = model.template()
    training, testing = (trace(model, module, training=mode) for mode in (True, False))
    return emit(plan(training), plan(testing), training.constants + testing.constants, model.layout, model.size)


@lru_cache(maxsize=256)
def compiled(model: ModelSpec) -> Shape | str:
    """The model's kernels, or why it has none."""
    try:
        shape = generate(model)
        Kernel(shape)
    except BuildError as error:
        return str(error)
    except Exception as error:  # the module runs in eager PyTorch, so whatever this is, it is the compiler's to own
        what = str(error) if isinstance(error, RefusedError) else f"what it does ({error!r})".replace("\\n", " ")
        return f"the compiler does not cover {what}{user_code_location(traceback.extract_tb(error.__traceback__))}"
    return shape

"""mamba-ssm and causal-conv1d as an oracle that runs on the CPU. `.ci/install-mamba` installs them without a GPU."""

import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import NamedTuple
from unittest.mock import Mock

import pytest

_PACKAGES = ("mamba_ssm", "causal_conv1d")
_EXTENSIONS = ("selective_scan_cuda", "causal_conv1d_cuda")


class MambaOracle(NamedTuple):
    selective_scan_ref: Callable
    causal_conv1d_ref: Callable
    Mamba: type
    Mamba2: type


def need(*packages):
    """Skips the test if any of the packages is missing. In CI the test fails instead."""
    if missing := [name for name in packages if find_spec(name) is None]:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{' and '.join(missing)} not installed: run .ci/install-mamba {sys.executable}")


def load_mamba():
    """Returns the two reference functions, and the mixer classes patched to use no CUDA kernel."""
    need(*_PACKAGES)
    return _private_copy()


@cache
def _private_copy():
    """Imports the packages with empty placeholders for their CUDA extensions, and then restores `sys.modules`."""

    def take_out():
        names = [name for name in sys.modules if name.partition(".")[0] in _PACKAGES + _EXTENSIONS]
        return {name: sys.modules.pop(name) for name in names}

    before = take_out()
    try:
        sys.modules.update({name: ModuleType(name) for name in _EXTENSIONS})
        sys.modules["mamba_ssm"] = module_from_spec(find_spec("mamba_ssm"))  # its __init__ needs far more
        scan = import_module("mamba_ssm.ops.selective_scan_interface")
        conv = import_module("causal_conv1d.causal_conv1d_interface")
        mixer = import_module("mamba_ssm.modules.mamba_simple")
        gated = import_module("mamba_ssm.ops.triton.layernorm_gated")
        for name in ("distributed.tensor_parallel", "distributed.distributed_utils", "ops.triton.ssd_combined"):
            sys.modules[f"mamba_ssm.{name}"] = Mock()
        second = import_module("mamba_ssm.modules.mamba2")
    finally:
        take_out()
        sys.modules.update(before)
    mixer.selective_scan_fn = scan.selective_scan_ref
    mixer.causal_conv1d_fn = None  # which makes it use its own nn.Conv1d
    second.causal_conv1d_update = second.selective_state_update = None  # which makes `step` plain PyTorch
    gated.rmsnorm_fn = gated.rms_norm_ref
    return MambaOracle(scan.selective_scan_ref, conv.causal_conv1d_ref, mixer.Mamba, second.Mamba2)

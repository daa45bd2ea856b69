"""mamba-ssm and causal-conv1d as an oracle that runs on the CPU. `.ci/install-mamba` installs them without a GPU."""

import os
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import NamedTuple

import pytest

_PACKAGES = ("mamba_ssm", "causal_conv1d")
_EXTENSIONS = ("selective_scan_cuda", "causal_conv1d_cuda")


class MambaOracle(NamedTuple):
    selective_scan_ref: Callable
    causal_conv1d_ref: Callable
    Mamba: type


def load_mamba():
    """The two reference functions, and `Mamba` wired to use no CUDA kernel. Skips if they are missing; in CI, fails."""
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{' and '.join(missing)} not installed: run .ci/install-mamba {sys.executable}")
    return _private_copy()


@cache
def _private_copy():
    """Import the packages around their CUDA extensions, and leave no trace that a later import could pick up."""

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
    finally:
        take_out()
        sys.modules.update(before)
    mixer.selective_scan_fn = scan.selective_scan_ref
    mixer.causal_conv1d_fn = None  # which makes it use its own nn.Conv1d
    return MambaOracle(scan.selective_scan_ref, conv.causal_conv1d_ref, mixer.Mamba)

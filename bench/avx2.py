"""Runs another benchmark with fasticl, its baselines and the matrix libraries all restricted to AVX2.

For example: python -m bench.avx2 speed cap-laptop
"""

import os
import sys

import platformdirs

LIMITS = {
    "FASTICL_CXXFLAGS": "-march=native -mno-avx512f",
    "ATEN_CPU_CAPABILITY": "avx2",  # torch.compile follows it too
    # Inductor's cache ignores the vector width, and loops generated for one width overrun their arrays at the other.
    "TORCHINDUCTOR_CACHE_DIR": platformdirs.user_cache_dir("fasticl-bench-avx2"),
    "JAX_COMPILATION_CACHE_DIR": platformdirs.user_cache_dir("fasticl-bench-jax-avx2"),
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.execve(sys.executable, [sys.executable, "-m", f"bench.{sys.argv[1]}", *sys.argv[2:]], os.environ | LIMITS)

"""Benchmarks. Run each from the top of a checkout, as `python -m bench.NAME`."""

CACHES = "FASTICL_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"  # environment variables for cache folders

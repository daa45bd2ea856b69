"""Times a guidance step at `small`, with enough prefixes for half of a SIMD vector and for a whole one."""

from bench.guidance_models import Variants, command
from fasticl_kernels.cpu.model import fits_half_a_vector

QUERIES = 8


def variants() -> Variants:
    half = max(count for count in (2, 4, 8) if fits_half_a_vector(count))
    return {f"{count} prefixes, ms": dict(batch=count * QUERIES, queries=QUERIES) for count in (half, 2 * half)}


main = command(__doc__, variants)

if __name__ == "__main__":
    main()

"""Times a guidance step of 128 prompts at `small`, with eight prompts to a prefix and with separate prompts."""

from bench.guidance_models import Variants, command

BATCH = 128  # sixteen prefixes fill the widest vector


def variants() -> Variants:
    return {
        "Eight prompts to a prefix, ms": dict(batch=BATCH, queries=8),
        "Separate prompts, ms": dict(batch=BATCH, queries=1),
    }


main = command(__doc__, variants)

if __name__ == "__main__":
    main()

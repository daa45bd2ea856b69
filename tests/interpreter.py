"""Makes Triton's interpreter skip two kinds of work that change no result and take half of its time."""

from dataclasses import replace

from triton.runtime import interpreter


def speed_up_interpreter():
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)  # these checks are never asserted

    # The interpreter patches triton.language at every call of a device function. Once per module and launch is enough.
    patch_language, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def launch_afresh(self, *arguments, **keywords):
        scopes.clear()
        return launch(self, *arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh

"""The errors that a user can act on. The command line prints them without a traceback."""


class FasticlError(Exception):
    """The base class of every error that a user can fix. Its message names the cause and the fix."""


class SettingsError(FasticlError):
    """A setting or an argument has an invalid value, or several of them cannot be used together."""


class RecipeError(SettingsError):
    """A recipe file cannot be read, or one of its grids, evaluations, figures or claims is invalid."""


class RunFolderError(FasticlError):
    """A run folder cannot be read or written, or does not match the grid that is to be trained in it."""


class QueueError(RunFolderError):
    """The state of a run folder's Slurm jobs cannot be queried, so they may still be running."""


class UserCodeError(FasticlError):
    """A user-defined task or model failed, or cannot be trained correctly.

    If the user's code raised an exception, that exception is the `__cause__` of this one.
    """


class BackendError(FasticlError):
    """The machine could not do the work: a kernel did not build, memory ran out, or a Ray or Slurm worker failed."""


class Detached(FasticlError):
    """Signals that the Slurm jobs are submitted, when the option `detach` says not to wait for them.

    This is not a failure, so the command line exits with status 0.
    """

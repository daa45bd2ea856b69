"""The errors that a user can act on. The command line prints them without a traceback."""


class FasticlError(Exception):
    """Its message names the cause and the fix."""


class SettingsError(FasticlError):
    """A setting, or a combination of them, that cannot be run."""


class FolderError(FasticlError):
    """A run folder that cannot be read, written or shared."""


class QueueError(FolderError):
    """Whether a folder's Slurm jobs are alive cannot be found out."""


class Detached(FasticlError):
    """No fault: the jobs are submitted, and the caller asked not to wait for them. The command line exits with 0."""


class UserCodeError(FasticlError):
    """A fault in a user's own task or model. The original exception, if any, is its `__cause__`."""

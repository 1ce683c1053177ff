"""The errors that are a user's to fix. Each message names the file, the cause and the remedy."""


class UserError(Exception):
    """Shown by the command line as a few lines, without a traceback."""


class ConfigError(UserError, ValueError):
    """An argument, flag or config value that cannot be honoured."""


class CheckpointError(UserError):
    """A checkpoint that is missing, damaged, unsafe or made for another model."""


class WeightsError(CheckpointError):
    """Weights that cannot be read, or that do not fit the model."""


class DataError(UserError):
    """An image, label file or dataset that cannot be used as it is."""


class OutputError(UserError):
    """A result that cannot be written, or that would replace a file of the user's."""


class InstallationError(UserError):
    """A package that is missing or broken."""


class TrainingError(UserError):
    """A run that cannot continue: a loss that stays non-finite, no memory, a full disk."""


class Stopped(UserError):
    """A run that a signal has ended in good order."""

    def __init__(self, signal: int, message: str = "") -> None:
        super().__init__(message)
        self.signal = signal

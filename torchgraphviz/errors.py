"""Every error and warning that we raise on purpose."""


class TorchGraphvizError(Exception):
    """The job could not be done; the message names the cause and the cure."""


class UnsupportedProgramError(TorchGraphvizError, TypeError):
    """The object passed as a program is not one we can read."""


class ReadError(TorchGraphvizError, ValueError):
    """A file or program is damaged, foreign or of an unknown version."""


class OptionError(TorchGraphvizError, ValueError):
    """An option has a value that does not fit the program."""


class WriteError(TorchGraphvizError, OSError):
    """An output file could not be written."""


class TorchGraphvizWarning(UserWarning):
    """The job was done, with a shortfall that the message explains."""


def require_inputs(inputs: object, **options: object) -> None:
    for name, value in options.items():
        if value is not None and inputs is None:
            raise OptionError(f"{name}= is for running the program. Pass inputs= as well.")

"""Every error and warning that we raise on purpose."""

_LONGEST_CAUSE = 300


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
    """Raises if an option that only matters for a run is given without inputs."""
    for name, value in options.items():
        if value is not None and inputs is None:
            raise OptionError(f"{name}= is for running the program. Pass inputs= as well.")


def first_line(error: BaseException) -> str:
    """The start of a library's message, without its full stop, to go inside a sentence of ours."""
    return str(error).strip().partition("\n")[0][:_LONGEST_CAUSE].rstrip(".")

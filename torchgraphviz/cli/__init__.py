"""The command line. A command's module is loaded only when it is needed.

In: arguments. Out: results on standard output, files, and an exit status. This file turns every
error into one line and a status, so the commands simply raise.
"""

import atexit
import gc
import importlib
import os
import sys
import traceback
import warnings
from typing import Any

import click

from torchgraphviz.cli.streams import complain, prepare_streams
from torchgraphviz.errors import TorchGraphvizError, TorchGraphvizWarning

COMMANDS = (
    "draw", "dump", "check", "diff", "verify", "extract", "run", "measure", "blame", "record",
)  # fmt: skip
"""Each is in the module of its name."""
_BRIEF_COMMANDS = ("draw", "dump", "check", "diff")
"""They hold one or two large graphs and make no garbage worth collecting."""
_COULD_NOT, _INTERRUPTED = 2, 130


def _skip_last_collection() -> None:
    """Python would search the whole graph for cycles as it ends."""
    # A CUDA build of torch loads Triton, which prints a list of all that was not collected.
    if "triton" not in sys.modules:
        gc.freeze()


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{cmd_name}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            hint = f"To draw it, run: torchgraphviz draw {args[0]}"
            hint = hint if os.path.isfile(args[0]) else f"Choose from {', '.join(COMMANDS)}."
            ctx.fail(f"No such command {args[0]!r}. {hint}")
        if args[0] in _BRIEF_COMMANDS and gc.isenabled():
            gc.disable()
            ctx.call_on_close(gc.enable)
        return super().resolve_command(ctx, args)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        prepare_streams()
        atexit.register(_skip_last_collection)
        # On Windows click would expand a glob of modules, such as `model.*`, into file names.
        return super().main(*args, **{"windows_expand_args": False, **kwargs})

    def invoke(self, ctx: click.Context) -> Any:
        # Status 1 says that the model failed a test, so no failure of ours may end with it.
        try:
            with warnings.catch_warnings():
                _show_our_warnings_plainly()
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except (KeyboardInterrupt, click.Abort):
            complain("error", "Interrupted.")
            ctx.exit(_INTERRUPTED)
        except (TorchGraphvizError, OSError) as error:
            complain("error", str(error))
        except MemoryError:
            complain("error", "Out of memory. Close other programs, or use a larger machine.")
        except Exception:
            traceback.print_exc()
            complain("error", "This is a bug in torchgraphviz. Please report the lines above.")
        raise click.exceptions.Exit(_COULD_NOT)


def _show_our_warnings_plainly() -> None:
    show_other = warnings.showwarning
    shown = set()

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if not issubclass(category, TorchGraphvizWarning):
            show_other(message, category, *args, **kwargs)
        elif str(message) not in shown:
            shown.add(str(message))
            complain("warning", str(message))

    warnings.simplefilter("always", TorchGraphvizWarning)
    warnings.showwarning = show


@click.group(
    "torchgraphviz", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="torchgraphviz", prog_name="torchgraphviz")
def main() -> None:
    """Draw a quantized PyTorch program, and list every scale in it.

    MODEL is a .pt2 archive from torch.export.save, a .pte, or a .json snapshot.

    \b
    Examples:
      torchgraphviz draw model.pt2            graph.svg and graph.xlsx
      torchgraphviz dump model.pt2 --cost     every op, with its id
      torchgraphviz diff baseline.json model.pt2

    Exit status: 0 fine; 1 the model failed the test asked for; 2 the job could not be done.
    """

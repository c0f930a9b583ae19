"""Python runs this before a recorded script. It hides itself, and waits for `import torch`.

Until then it imports nothing of ours, since that would load NumPy before the script has had the
chance to set variables such as OMP_NUM_THREADS.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any


class ImportWatcher:
    """Calls back as soon as a module has run, which is before any `from module import name`."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[Any], None]]] = {}

    def when_imported(self, name: str, callback: Callable[[Any], None]) -> None:
        if name in sys.modules:
            callback(sys.modules[name])
        else:
            self._waiting.setdefault(name, []).append(callback)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._waiting:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_tell(module: Any) -> None:
            try:
                execute(module)
            except BaseException as error:
                # Our frame is left out of the script's traceback.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            # One loader may serve many modules, so the name is taken from the module.
            for callback in self._waiting.pop(module.__name__, ()):
                callback(module)

        spec.loader.exec_module = execute_and_tell
        return spec


def _start() -> None:
    here = os.path.dirname(__file__)
    journal = os.environ.pop("TORCHGRAPHVIZ_JOURNAL")
    _, separator, own_path = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if separator:
        os.environ["PYTHONPATH"] = own_path
    sys.path.remove(here)
    process = os.getpid()
    watcher = ImportWatcher()

    def install(_: object) -> None:
        # We may be running from a checkout, which the script's path does not include.
        package_parent, _, _ = here.rpartition(f"{os.sep}torchgraphviz{os.sep}")
        sys.path.append(package_parent)
        try:
            from torchgraphviz.jobs.record.hooks import install_hooks

            install_hooks(journal, process, watcher.when_imported)
        except Exception as error:
            print(f"warning: torchgraphviz cannot record: {error!r}", file=sys.stderr)
        finally:
            # The script's own path may have it too, so only the last one goes.
            del sys.path[max(at for at, entry in enumerate(sys.path) if entry == package_parent)]

    sys.meta_path.insert(0, watcher)
    watcher.when_imported("torch", install)

    # The environment may have a sitecustomize of its own, which this one has hidden.
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _start()

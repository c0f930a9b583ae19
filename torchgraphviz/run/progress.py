"""The progress bar of a long run."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(text: str, total: int | None, unit: str, is_shown: bool | None) -> Any:
    """It shows on a terminal unless `is_shown` says otherwise. A process may have no stderr."""
    is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
    is_shown = is_open and (sys.stderr.isatty() if is_shown is None else is_shown)
    return tqdm(desc=text, total=total, unit=unit, leave=False, disable=not is_shown)

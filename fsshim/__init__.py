"""Run unchanged Python jobs on mounts that refuse locks, renames or random writes."""

# Every interpreter may import this file, so each function imports its machinery when called.
from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ContextManager

    from .base.settings import AnyPath

__all__ = ["install", "probe", "stage", "status", "uninstall"]


def __getattr__(name: str) -> Any:
    if name != "__version__":
        raise AttributeError(f"module 'fsshim' has no attribute {name!r}")
    from .base.settings import VERSION

    return VERSION


def install(**settings: Any) -> None:
    """Switch fsshim on in this process and the processes it starts.

    Keywords are the FSSHIM_* variables in lower case, without the prefix, and override them.
    A bad value raises ValueError and changes nothing.
    """
    from . import activation

    activation.install(settings)


def uninstall() -> None:
    """Publish what is pending, then restore the patched functions and the environment."""
    from . import activation

    activation.uninstall()


def status() -> dict[str, Any]:
    """Say whether fsshim is on, how, with which settings and patches, and what has fallen back."""
    from . import activation

    return activation.status()


def probe(path: AnyPath) -> dict[str, Any]:
    """Test the filesystem that holds `path`. The result is what `fsshim probe --json` prints."""
    from .cli import survey

    return survey.survey(path)


def stage(path: AnyPath) -> ContextManager[str]:
    """Yield a path on a healthy disk that stands for `path`, and publish it when the block ends."""
    from .sessions import explicit

    return explicit.stage(path)


def _start(way: str = "FSSHIM") -> None:
    """Activate at interpreter start, where no failure may stop the program."""
    finder = _OwnFiles()
    sys.meta_path.insert(0, finder)
    try:
        from . import activation

        activation.start(way)
    except Exception as error:
        # By the time of that import, the job may have set a signal handler that raises.
        if way == "fsshim.auto" and not isinstance(error, ImportError) and not getattr(error, "errno", None):
            raise
        print(f"fsshim: could not start, so it is off: {error!r}", file=sys.stderr)
    finally:
        sys.meta_path.remove(finder)


class _OwnFiles:
    """Says where our modules are. Searching for them would be a quarter of what fsshim adds to a start."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        loader: Any = type(__spec__.loader)
        if not name.startswith("fsshim.") or loader.__name__ != "SourceFileLoader":
            return None
        base = path[0] + os.sep + name.rpartition(".")[2]
        is_package = not os.access(f"{base}.py", os.F_OK)
        file = f"{base}{os.sep}__init__.py" if is_package else f"{base}.py"
        if is_package and not os.access(file, os.F_OK):
            return None
        spec = type(__spec__)(name, loader(name, file), origin=file)
        spec.has_location, spec.submodule_search_locations = True, [base] if is_package else None
        return spec

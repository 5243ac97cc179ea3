"""Which module sets off which patch, and the import hook that notices."""

from __future__ import annotations

import _thread
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

# (name in FSSHIM_DISABLE, module to wait for, module in fsshim.patches)
TARGETS = (
    ("open", "io", "opening"),
    ("os", "os", "paths"),
    ("processes", "os", "processes"),
    ("processes", "_posixsubprocess", "processes"),
    ("fcntl", "fcntl", "fcntl"),
    ("h5py", "h5py", "h5py"),
    ("netcdf4", "netCDF4", "netcdf4"),
    ("tables", "tables", "tables"),
    ("safetensors", "safetensors", "safetensors"),
    ("sqlite3", "sqlite3", "sqlite3"),
    ("tensorflow", "tensorflow.python.lib.io.file_io", "tensorflow.gfile"),
    ("tensorflow", "tensorflow.python.ops.gen_summary_ops", "tensorflow.summaries"),
    ("tensorflow", "tensorflow.python.lib.io.tf_record", "tensorflow.reading"),
    ("tensorflow", "tensorflow.python.ops.gen_io_ops", "tensorflow.reading"),
    ("tensorflow", "tensorflow.python.training.py_checkpoint_reader", "tensorflow.reading"),
    ("tensorflow", "tensorflow.python.saved_model.save", "tensorflow.functions"),
    ("tensorflow", "tensorflow.python.training.saver", "tensorflow.sessions"),
    ("tensorflow", "tensorflow.python.checkpoint.checkpoint", "tensorflow.sessions"),
    ("tensorflow", "tensorflow.python.checkpoint.functional_saver", "tensorflow.checkpoints"),
    # Where older releases keep the last two.
    ("tensorflow", "tensorflow.python.training.tracking.util", "tensorflow.sessions"),
    ("tensorflow", "tensorflow.python.training.saving.functional_saver", "tensorflow.checkpoints"),
)
_WATCHED = frozenset(target for _, target, _ in TARGETS)


class ImportWatcher:
    """A finder that leaves the finding to the others, and calls back once a target has been executed."""

    def __init__(self, imported: Callable[[ModuleType], None]) -> None:
        self._imported = imported
        self._searching: set[tuple[int, str]] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _WATCHED:
            return None
        search = (_thread.get_ident(), name)
        if search in self._searching:  # another import hook is asking every finder, as this one does
            return None
        self._searching.add(search)
        try:
            for finder in sys.meta_path:
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _NotifyingLoader(spec.loader, self._imported)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(search)


class _NotifyingLoader:
    def __init__(self, loader: Any, imported: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._imported = imported

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # The module sees only its real loader, which importlib.resources and others inspect.
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._imported(module)

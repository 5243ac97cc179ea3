"""Putting a wrapper in place of a function, and taking it out again."""

from __future__ import annotations

import sys
from abc import ABCMeta

from . import late, system

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Function = Callable[..., Any]

# These keep C functions on their classes. Elsewhere, only module globals are searched for copies.
_CLASS_KEEPERS = ("pathlib", "portalocker")
# fsshim's own I/O goes to the C modules. The others are in every process and have no copies to look for.
_KEEP_ORIGINALS = {*sys.builtin_module_names, "os", "codecs", "stat", "_collections_abc", "_frozen_importlib_external"}


class _StandIn:
    """Passes for a C function.

    A `def` would gain `self` when stored on a class and drop out of `os.supports_*`; a proxy would not pickle.
    """

    # As a slot, __call__ can differ from one instance to the next, and is reached with no frame in between.
    __slots__ = ("__call__", "__wrapped__", "__dict__", "__weakref__")

    def __init__(self, original: Function, replacement: Function, module: str) -> None:
        self.__call__, self.__wrapped__ = replacement, original
        self.__module__, self.__doc__ = module, original.__doc__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)  # for inspect

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)  # two patches may wrap one function

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__wrapped__.__name__


class Alias(ABCMeta):
    """For a subclass that passes for its base, which objects that were made from C or earlier still belong to.

    It is an ABCMeta only so that the job can still mix the class with an abstract one.
    """

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, other: type) -> bool:
        return type.__subclasscheck__(cls if isinstance(cls.__base__, Alias) else cls.__mro__[1], other)


def as_called_from(depth: int, function: Function) -> Function:
    """A C function's warning names the frame that calls it. This lends that frame the line of the job, so far up."""
    frame: Any = sys._getframe(1)
    for _ in range(depth):
        frame = frame.f_back or frame
    call: Any = lambda function, args, options: function(*args, **options)  # noqa: E731
    code = call.__code__.replace(co_filename=frame.f_code.co_filename, co_firstlineno=frame.f_lineno or 0)
    stand_in = type(call)(code, frame.f_globals)
    return lambda *args, **options: stand_in(function, args, options)


def is_supervised() -> bool:
    """A guess that costs nothing at start. Acting on it does no harm if it is wrong."""
    return b"FSSHIM_NATIVE" in system.environ


class Patcher:
    """Makes one patch's changes, and remembers how to undo them."""

    def __init__(self) -> None:
        self._stand_ins: list[_StandIn] = []
        self._changes: list[tuple[Any, str, Any, Any]] = []
        self._active = True

    def replace(self, module: Any, name: str, make: Callable[[Function], Function]) -> None:
        """Replace a C function of the standard library, if this platform has it, with `make(original)`."""
        original = getattr(module, name, None)
        if original is None:
            return
        stand_in = _StandIn(original, make(original), module.__name__)
        self._stand_ins.append(stand_in)
        self.set(module, name, stand_in)

    def wrap(self, owner: Any, name: str, wrapper: Function) -> None:
        """Route a library's function or method through `wrapper(wrapped, instance, args, kwargs)`."""
        # Slow to import, so not before a heavy library is. `load` declines inside another, which keeps forks away too.
        late.load(late.Module("fsshim.base.wrapping"))
        from .wrapping import FunctionWrapper

        class Wrapper(FunctionWrapper):  # type: ignore[misc]
            """Copied and pickled by name, as a function is."""

            def __copy__(self) -> Any:
                return self

            def __deepcopy__(self, _: object) -> Any:
                return self

            def __reduce_ex__(self, _: object) -> Any:
                return self.__wrapped__.__qualname__

        self.set(owner, name, Wrapper(vars(owner)[name], wrapper, lambda: self._active))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Give an existing attribute of a module or class another value."""
        original = vars(owner)[name]
        if isinstance(owner, type(sys)):
            system.originals.setdefault((owner.__name__, name), original)
        setattr(owner, name, value)
        self._changes.append((owner, name, original, value))

    def undo(self) -> None:
        # Whoever keeps a wrapper, or has wrapped it in turn, gets the original behaviour from it.
        self._active = False
        for stand_in in self._stand_ins:
            stand_in.__call__ = stand_in.__wrapped__
        for owner, name, original, value in reversed(self._changes):
            if vars(owner).get(name) is value:
                setattr(owner, name, original)
        _rebind({id(value): original for _, _, original, value in self._shared_changes()})

    def _shared_changes(self) -> list[tuple[Any, str, Any, Any]]:
        return [change for change in self._changes if isinstance(change[0], type(sys)) and callable(change[2])]


def rebind_copies(patchers: list[Patcher]) -> None:
    """Reach the modules that took their own reference before the patch, as `from fcntl import flock` does."""
    _rebind({id(original): value for patcher in patchers for _, _, original, value in patcher._shared_changes()})


def _rebind(replacements: dict[int, Any]) -> None:
    if not replacements:
        return
    for module_name, module in list(sys.modules.items()):
        if module_name in _KEEP_ORIGINALS or module_name.startswith("fsshim"):
            continue
        if not issubclass(type(module), type(sys)):
            continue
        # Not vars(): any attribute access would set off a lazily loaded module.
        namespace = object.__getattribute__(module, "__dict__")
        if not replacements.keys().isdisjoint(map(id, list(namespace.values()))):
            namespace.update({k: replacements[id(v)] for k, v in list(namespace.items()) if id(v) in replacements})
        if module_name.startswith(_CLASS_KEEPERS):
            for keeper in [value for value in namespace.values() if isinstance(value, type)]:
                for name, value in list(vars(keeper).items()):
                    function = value.__func__ if isinstance(value, staticmethod) else value
                    if id(function) in replacements:
                        setattr(keeper, name, staticmethod(replacements[id(function)]))

"""Code that no patch reaches, and what it needs from `fsshim run --native`."""

from __future__ import annotations

import sys

from ..base import report, settings
from .libraries import IN_PLACE, PATCHED, Library

# What the supervisor supplies and native code may rely on, the commonest cause of failure first.
NEEDS = (
    *("rename", "replace", "flock", "fcntl", "random-write", "update", "append", "hard-link", "symlink"),
    *("rename-directory", "read-back", "truncate", "write-after-fsync", "mmap", "fsync", "chmod", "utime"),
)
LINKS = ("hard-link", "symlink")
# The packages whose own native code either has a patch or writes no files.
SERVED_PACKAGES = {"fsshim", "wrapt", "numpy", *(name.partition(".")[0] for each in PATCHED for name in each.modules)}

# Writers whose needs have been measured, so that the doctor can name them.
UNPATCHED = (
    Library("orbax", {"orbax.checkpoint": ""}, "orbax-checkpoint", "rename replace fcntl fsync unlink"),
    Library("tensorstore", {"tensorstore": ""}, "tensorstore", "rename replace fcntl fsync"),
    Library("LMDB", {"lmdb": ""}, "lmdb", IN_PLACE + "mmap fcntl fsync"),
    Library("DuckDB", {"duckdb": ""}, "duckdb", "random-write update read-back write-after-fsync fcntl fsync unlink"),
    Library("delta-rs", {"deltalake": ""}, "deltalake", "rename hard-link"),
    Library("RocksDB", {"rocksdict": ""}, "rocksdict", "rename replace write-after-fsync fcntl fsync unlink"),
    Library("LevelDB", {"plyvel": ""}, "plyvel", "rename replace write-after-fsync fcntl fsync unlink"),
    Library("rasterio", {"rasterio": ""}, "rasterio", "random-write read-back"),
    # Its linker writes only to the cache folder, so the doctor cannot say from an installed torch that it will fail.
    Library("torch.compile", {"torch._inductor.compile_fx": ""}, "", "random-write read-back"),
)


def is_loaded() -> bool:
    """Whether an installed package has brought native code that no patch reaches."""
    for name, module in list(sys.modules.items()):
        if isinstance(module, type(sys)) and name.partition(".")[0] not in SERVED_PACKAGES:
            # Not getattr, which would set off a lazily loaded module.
            file = str(object.__getattribute__(module, "__dict__").get("__file__"))
            if file.endswith(".so") and "/lib-dynload/" not in file:
                return True
    return False


def command(lacks: list[str]) -> str:
    """What serves native code on a mount that lacks these."""
    needs_copies = set(lacks) & set(LINKS) and settings.current().links != "copy"
    switch = "FSSHIM=1 " * settings.only_reports()
    return switch + "FSSHIM_LINKS=copy " * bool(needs_copies) + report.command("run", "--native")

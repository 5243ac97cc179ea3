"""The one table of libraries: what is patched and when, and which native writers have no patch."""

from __future__ import annotations


class Library:
    """One row. The lists are words with spaces between them.

    name           what FSSHIM_DISABLE and `fsshim.status()` call it
    modules        each module to wait for, with its patches in fsshim.patches, if it has any
    distributions  the names that pip knows it by, by which the doctor finds it
    needs          the capabilities without which it fails, unless its patch or `fsshim run --native` steps in
    """

    def __init__(self, name: str, modules: dict[str, str], distributions: str = "", needs: str = "") -> None:
        self.name, self.modules, self.distributions, self.needs = name, modules, distributions, needs


_IN_PLACE = "random-write update read-back truncate "
_RENAMING = "rename replace rename-directory "
_LOCKS = "flock fcntl "
_OPENCV = "opencv-python opencv-python-headless opencv-contrib-python opencv-contrib-python-headless"

PATCHED = (
    Library("open", {"io": "opening fileio", "py_compile": "py_compile"}),
    Library("os", {"os": "paths descriptors", "mmap": "mapping", "socket": "sockets"}),
    Library("fcntl", {"fcntl": "fcntl"}, "portalocker filelock iopath fvcore detectron2"),
    Library("processes", {"os": "processes", "_posixsubprocess": "processes"}),
    Library("sqlite3", {"sqlite3": "sqlite3"}, "", _IN_PLACE + _LOCKS),
    Library("h5py", {"h5py": "h5py"}, "h5py", _IN_PLACE + _LOCKS),
    Library("netcdf4", {"netCDF4": "netcdf4"}, "netCDF4", _IN_PLACE + _LOCKS),
    Library("tables", {"tables": "tables"}, "tables", _IN_PLACE + _LOCKS),
    Library("safetensors", {"safetensors": "safetensors"}, "safetensors", _RENAMING + "truncate"),
    Library("opencv", {"cv2": "opencv"}, _OPENCV, _IN_PLACE),
    Library("soundfile", {"soundfile": "soundfile"}, "soundfile", _IN_PLACE + "write-after-fsync"),
    Library(
        "torch",
        {"torch.storage": "torch.sharing", "torch.distributed.checkpoint.filesystem": "torch.checkpoints"},
        "torch",
    ),
    Library(
        "tensorflow",
        {
            "tensorflow.python.lib.io.file_io": "tensorflow.gfile",
            "tensorflow.python.ops.gen_summary_ops": "tensorflow.summaries",
            "tensorflow": "tensorflow.checkpoints tensorflow.sessions tensorflow.reading",
        },
        "tensorflow tensorflow-cpu tensorflow-gpu tensorflow-aarch64",
        _RENAMING + "append",
    ),
)

# These write from native code, where only `fsshim run --native` reaches.
UNPATCHED = (
    Library("orbax", {"orbax.checkpoint": ""}, "orbax-checkpoint", "rename replace fcntl fsync unlink"),
    Library("tensorstore", {"tensorstore": ""}, "tensorstore", "rename replace fcntl fsync"),
    Library("LMDB", {"lmdb": ""}, "lmdb", _IN_PLACE + "mmap fcntl fsync"),
    Library("DuckDB", {"duckdb": ""}, "duckdb", "random-write update read-back write-after-fsync fcntl fsync unlink"),
    Library("delta-rs", {"deltalake": ""}, "deltalake", "rename hard-link"),
    Library("RocksDB", {"rocksdict": ""}, "rocksdict", "rename replace write-after-fsync fcntl fsync unlink"),
    Library("LevelDB", {"plyvel": ""}, "plyvel", "rename replace write-after-fsync fcntl fsync unlink"),
    Library("rasterio", {"rasterio": ""}, "rasterio", "random-write read-back"),
    # Its linker writes only to the cache folder, so the doctor cannot say from an installed torch that it will fail.
    Library("torch.compile", {"torch._inductor.compile_fx": ""}, "", "random-write read-back"),
)

"""What is patched, and when."""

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


IN_PLACE = "random-write update read-back truncate "
_RENAMING = "rename replace rename-directory "
_LOCKS = "flock fcntl "
_CHILDREN = ("subprocess", "multiprocessing.popen_fork", "multiprocessing.popen_forkserver")
_OPENCV = "opencv-python opencv-python-headless opencv-contrib-python opencv-contrib-python-headless"

PATCHED = (
    Library("open", {"io": "opening fileio", "py_compile": "py_compile"}),
    Library("os", {"os": "paths descriptors", "mmap": "mapping", "socket": "sockets"}),
    Library("fcntl", {"fcntl": "fcntl"}, "portalocker filelock iopath fvcore detectron2"),
    Library(
        "processes", {"os": "processes endings", "_posixsubprocess": "processes", **dict.fromkeys(_CHILDREN, "endings")}
    ),
    Library("sqlite3", {"sqlite3": "sqlite3"}, "", IN_PLACE + _LOCKS),
    Library("h5py", {"h5py": "h5py"}, "h5py", IN_PLACE + _LOCKS),
    Library("netcdf4", {"netCDF4": "netcdf4"}, "netCDF4", IN_PLACE + _LOCKS),
    Library("tables", {"tables": "tables"}, "tables", IN_PLACE + _LOCKS),
    Library("safetensors", {"safetensors": "safetensors"}, "safetensors", _RENAMING + "truncate"),
    Library("opencv", {"cv2": "opencv"}, _OPENCV, IN_PLACE),
    Library("soundfile", {"soundfile": "soundfile"}, "soundfile", IN_PLACE + "write-after-fsync"),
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

# patch -> what FSSHIM=report applies in its place. The others are left out.
REPORTING = {
    "endings": "endings",
    "opening": "reporting.opening",
    **dict.fromkeys(("paths", "fcntl", "mapping"), "reporting.calls"),
    **dict.fromkeys(
        ("sqlite3", "h5py", "tables", "safetensors", "soundfile", "tensorflow.gfile"), "reporting.libraries"
    ),
}

"""Reading the HDF5 files that a job left, without fsshim."""

import h5py


def datasets(path, **options):
    """{name: value} for the datasets at the top of a file."""
    with h5py.File(path, "r", **options) as file:
        return {name: item[()].tolist() for name, item in file.items() if isinstance(item, h5py.Dataset)}


def names(mount):
    return sorted(str(path.relative_to(mount.backing)) for path in mount.backing.rglob("*"))

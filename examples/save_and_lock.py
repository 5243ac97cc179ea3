"""An ordinary job: it takes a lock, saves an HDF5 file and renames it. Only the report at the end knows of fsshim."""

import fcntl
import os
import sys

import h5py

import fsshim

os.chdir(sys.argv[1])
with open("example.lock", "a") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    with h5py.File("example.h5.new", "w") as file:
        file["weights"] = [0.5, 1.5, 2.5]
    os.replace("example.h5.new", "example.h5")
os.unlink("example.lock")

with h5py.File("example.h5", "r") as file:
    print(f"\nRead {file['weights'][:].tolist()} back from {os.path.abspath('example.h5')}")

fallbacks = [fallback["kind"] for fallback in fsshim.status()["fallbacks"]]
print("Fell back for:", ", ".join(fallbacks) or "nothing, since this folder needs no help")

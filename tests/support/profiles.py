"""What each modelled filesystem refuses. These are models, built from documentation and reports."""

from __future__ import annotations

from dataclasses import dataclass, replace
from errno import EACCES, EAGAIN, EBADF, EEXIST, EINVAL, EIO, EMFILE, ENODEV, ENOLCK, ENOSYS, ENOTSUP, EPERM, EROFS

LANDS_AT_END = "lands-at-end"

SHARED = "shared"  # real locks on the backing file, so they hold between mounts
GRANTED = "granted"  # yes to everyone
HANGS = "hangs"  # no answer until the unmount; as on NFS, not even SIGKILL frees the caller


@dataclass(frozen=True)
class Profile:
    """Unless noted, a field is the errno that refuses an operation, or None to let it through."""

    random_write: int | str | None = None  # a write that is not at the end; also takes LANDS_AT_END
    append: int | None = None  # a write to a file that already had contents when it was opened
    write_after_fsync: int | None = None
    read_back: int | None = None  # a read on a handle that is open for writing
    reopen: int | None = None  # opening a non-empty file for writing, without O_TRUNC
    overwrite: int | None = None  # opening an existing file with O_TRUNC
    open_missing_rw: int | None = None  # in place of ENOENT, for O_RDWR without O_CREAT
    truncate: int | None = None  # to any size; O_TRUNC still works
    truncate_nonzero: int | None = None
    shared_mmap: int | None = None  # the kernel answers this one, always with ENODEV
    upload: int | None = None  # creating a file, or opening one to write
    sendfile: int | None = None  # once 64 KiB have been sent

    rename: int | None = None
    rename_onto_existing: int | None = None
    rename_onto_open: int | None = None  # open through this mount
    rename_full_directory: int | None = None
    unlink: int | None = None
    unlink_open: int | None = None  # as under libfuse, which deletes an open file by renaming it
    unlink_busy: int | None = None  # the same, but a close counts at once
    special_files: int | None = None  # sockets and FIFOs
    link: int | None = None  # recent kernels turn ENOSYS into EPERM
    symlink: int | None = None

    chmod: int | None = None
    chown: int | None = None
    utime: int | None = None
    xattr: int | None = None
    fsync: int | None = None  # the kernel turns ENOSYS into success

    # An errno, SHARED, GRANTED or HANGS. With None the kernel keeps the locks, for this mount alone.
    flock: int | str | None = None
    fcntl: int | str | None = None
    flock_open_mode: int | None = None  # exclusive on a read-only handle, shared on a write-only one
    unlock: int | None = None  # of a SHARED lock; closing the file still releases it

    fsname: str = "testfs"  # the source in the mount table
    subtype: str | None = None  # the type there is fuse.<subtype>
    latency: float = 0  # seconds for each request, lookups included
    release_delay: float = 0  # seconds for which a closed file still counts as open
    open_awaits_release: bool = False  # Mountpoint up to 1.21, where until then it is in the way of the next open
    out_of_view: bool = False  # the server has a PID namespace of its own and no telling command line, as in a pod
    entry_timeout: float = 0
    attr_timeout: float = 0
    negative_timeout: float = 0
    size_hidden: bool = False  # fstat gives 0 while a file is being written, as on real HDFS
    read_only: bool = False
    permissions: bool = False  # have the kernel check modes, at the cost of more requests
    space: tuple[tuple[str, int], ...] = ()  # made-up fields of statvfs
    quirks: tuple[str, ...] = ()  # names of classes in quirks.py


# An object store's client that nobody knows by name. Unlike on Mountpoint, each write is stored at once.
SEQUENTIAL = Profile(
    random_write=EINVAL,
    reopen=EPERM,
    read_back=EBADF,
    write_after_fsync=EIO,
    truncate=EPERM,
    rename=ENOSYS,
    link=EPERM,
    symlink=EPERM,
    chmod=EPERM,
    utime=EPERM,
)

HDFS = Profile(
    random_write=ENOTSUP,
    read_back=ENOTSUP,
    truncate_nonzero=ENOTSUP,
    rename_onto_existing=EIO,
    link=EPERM,
    symlink=ENOTSUP,
)
GCSFUSE = Profile(rename_full_directory=EMFILE, link=EPERM)
# With --allow-delete and --allow-overwrite. The rest of its ways are in mountpoint.py.
MOUNTPOINT = Profile(
    reopen=EPERM,
    rename=ENOSYS,
    link=EPERM,
    symlink=EPERM,
    xattr=ENOTSUP,
    release_delay=0.02,
    fsname="mountpoint-s3",
    quirks=("Mountpoint",),
)

PROFILES = {
    "healthy": Profile(),
    "hdfs": HDFS,
    "azureml": Profile(rename=EROFS, link=ENOTSUP, symlink=ENOTSUP),
    **{f"nolocks-{n}": Profile(flock=n, fcntl=n) for n in (EIO, EBADF, ENOLCK, ENOSYS, ENOTSUP)},
    "nfs4": Profile(flock=SHARED, fcntl=SHARED, flock_open_mode=EBADF),
    "nfs3-hang": Profile(flock=HANGS, fcntl=HANGS),
    "s3": MOUNTPOINT,
    "s3-nodelete": replace(MOUNTPOINT, unlink=EPERM),
    "sequential": SEQUENTIAL,
    "sequential-nodelete": replace(SEQUENTIAL, unlink=EPERM),
    "databricks": Profile(
        random_write=ENOTSUP,
        append=ENOTSUP,
        truncate=ENOTSUP,
        link=ENOSYS,
        symlink=ENOSYS,
        shared_mmap=ENODEV,
    ),
    "gcsfuse": GCSFUSE,
    "alluxio": Profile(random_write=LANDS_AT_END, reopen=EEXIST, link=EPERM, symlink=ENOTSUP, shared_mmap=ENODEV),
    "locks-always-granted": Profile(flock=GRANTED, fcntl=GRANTED),
    "unlock-fails": Profile(flock=SHARED, fcntl=SHARED, unlock=ENOSYS),
    "no-metadata": Profile(chmod=ENOTSUP, utime=ENOTSUP, xattr=ENOTSUP, fsync=ENOTSUP),
    "flaky-rename": Profile(rename_onto_open=EACCES),
    # As the products are mounted by default. The first has no telling name, so it is left to the probe.
    "hdfs-defaults": replace(
        HDFS, entry_timeout=60, attr_timeout=60, release_delay=0.02, quirks=("LateSize", "HdfsStreams")
    ),
    "s3-no-flags": replace(MOUNTPOINT, unlink=EPERM, overwrite=EPERM),
    "s3-express": replace(MOUNTPOINT, rename=None, reopen=None),  # with --incremental-upload
    "s3-1.21": replace(MOUNTPOINT, open_awaits_release=True),
    "s3-readonly": replace(MOUNTPOINT, upload=EIO, unlink=EIO),
    "gcsfuse-defaults": replace(
        GCSFUSE,
        subtype="gcsfuse",
        entry_timeout=60,
        attr_timeout=60,
        negative_timeout=5,
        xattr=ENOTSUP,
        special_files=ENOTSUP,
        quirks=("StaleObjects",),
        space=(("f_bsize", 1 << 20), ("f_frsize", 1 << 17), ("f_blocks", 1 << 33), ("f_files", 1 << 50)),
    ),
    # Network filesystems, which lack nothing outright.
    "nfs-silly": Profile(quirks=("SillyRename",)),
    "smb-open": Profile(rename_onto_open=EACCES, unlink_busy=EACCES),
    "rename-lag": Profile(quirks=("RenameLag",)),
    "negative-cache": Profile(quirks=("NegativeCache",)),
    "fixed-owner": Profile(chown=EPERM),
    "lustre-xattr": Profile(quirks=("LustreAttribute",)),
    "direct-io": Profile(shared_mmap=ENODEV),
    "gpfs-sendfile": Profile(sendfile=EAGAIN),
    "drvfs": Profile(quirks=("ReadOnlyAttribute",)),
    "no-sockets": Profile(special_files=ENOTSUP),
}


def resolve(name, **overrides):
    """The named profile with some fields changed. `locks=` sets both `flock` and `fcntl`."""
    if "locks" in overrides:
        locks = overrides.pop("locks")
        overrides = {"flock": locks, "fcntl": locks, **overrides}
    return replace(PROFILES[name], **overrides)

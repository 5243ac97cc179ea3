"""A backing folder as a bucket: whole objects that appear at once, and folders that exist through what is in them."""

import errno
import os
import shutil
import stat
import time
from contextlib import suppress


def etag_of(status):
    return status.st_ino, status.st_size, status.st_mtime_ns


class Bucket:
    """Keys are paths below the backing folder. A folder that a test made empty stands for one with a marker object."""

    def __init__(self, backing):
        self._backing = backing

    def path(self, key):
        return os.path.join(self._backing, key)

    def head(self, key):
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.lstat(self.path(key))
        return None

    def kinds_in(self, key):
        with suppress(FileNotFoundError), os.scandir(self.path(key)) as found:
            return {entry.name: stat.S_IFDIR if entry.is_dir() else stat.S_IFREG for entry in found}
        return {}

    def start_upload(self):
        """A descriptor for bytes that no listing shows."""
        return os.open(self._backing, os.O_TMPFILE | os.O_RDWR, 0o644)

    def put(self, key, upload):
        arriving = f"{self._backing}.{os.urandom(8).hex()}"
        folder = os.open("/proc/self/fd", os.O_PATH)
        try:
            os.link(str(upload), arriving, src_dir_fd=folder)
        finally:
            os.close(folder)
        os.utime(arriving, ns=(time.time_ns(),) * 2)
        etag = etag_of(os.stat(arriving))
        self._arrive(arriving, key)
        return etag

    def append(self, key, upload, offset, etag):
        """Add an upload's bytes from `offset` on, unless another host has changed the object."""
        found = self.head(key)
        if not found or etag_of(found) != etag:
            raise OSError(errno.EIO, "precondition failed")
        with open(f"/proc/self/fd/{upload}", "rb") as source, open(self.path(key), "ab") as target:
            source.seek(offset)
            shutil.copyfileobj(source, target)
        return etag_of(self.head(key))

    def rename(self, key, new_key):
        self._arrive(self.path(key), new_key)
        self._drop_empty_folders(key)

    def delete(self, key):
        os.unlink(self.path(key))
        self._drop_empty_folders(key)

    def _arrive(self, source, key):
        while True:  # a delete, through any mount, may take the new folders away again
            try:
                os.makedirs(os.path.dirname(self.path(key)), 0o755, exist_ok=True)
                return os.rename(source, self.path(key))
            except FileNotFoundError:
                os.lstat(source)
            except FileExistsError as error:
                if os.path.isfile(error.filename):
                    raise

    def _drop_empty_folders(self, key):
        with suppress(OSError):
            while key := os.path.dirname(key):
                os.rmdir(self.path(key))

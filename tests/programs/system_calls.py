"""Makes a fixed series of system calls in the working folder, and prints what each gave, to compare with a disk."""

import ctypes
import mmap
import os
import subprocess
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
NOREPLACE, EXCHANGE, HERE = 1, 2, -100


def show(action, *arguments, **options):
    try:
        print(action.__name__, repr(action(*arguments, **options)))
    except OSError as error:
        print(action.__name__, "errno", error.errno)


def renameat2(old, new, flags):
    return libc.renameat2(HERE, old.encode(), HERE, new.encode(), flags) and ctypes.get_errno()


def from_another_process(script):
    return subprocess.run(["sh", "-c", script], capture_output=True).stdout


def read(name):
    return Path(name).read_bytes()


# A file that is open shows at once, to everybody.
file = os.open("a b é?#", os.O_RDWR | os.O_CREAT | os.O_EXCL)
os.pwrite(file, b"world", 6), os.pwrite(file, b"hello ", 0)
show(from_another_process, "ls -A; stat -c %s a*; cat a*")
show(os.path.samestat, os.fstat(file), os.stat("a b é?#"))
show(os.get_inheritable, file)
show(os.open, "a b é?#", os.O_WRONLY | os.O_CREAT | os.O_EXCL)
show(os.open, "a b é?#/", os.O_WRONLY)
show(os.open, "missing", os.O_RDWR)
show(os.open, "missing/file", os.O_WRONLY | os.O_CREAT)
show(os.open, ".", os.O_WRONLY)
show(os.open, "x" * 5000, os.O_WRONLY | os.O_CREAT)
show(libc.open, None, os.O_WRONLY)
show(os.fsync, 999)

# Its descriptor follows it through a rename, and outlives its name.
os.mkdir("folder")
folder = os.open("folder", os.O_RDONLY)
show(os.rename, "a b é?#", "moved", dst_dir_fd=folder)
show(os.ftruncate, file, 5)
show(os.posix_fallocate, file, 0, 7)
show(os.fsync, file)
show(os.fsync, folder)
os.close(folder)
show(os.rename, "folder", "renamed")
os.pwrite(file, b"!", 6)
show(read, "renamed/moved")
show(os.rmdir, "renamed")
show(os.unlink, "renamed/moved")
show(os.pread, file, 10, 0)
os.close(file)
show(os.rmdir, "renamed/")
show(os.listdir)

# A mapping keeps a file open.
Path("mapped").write_bytes(bytes(8))
with open("mapped", "r+b") as opened:
    mapping = mmap.mmap(opened.fileno(), 0)
mapping[2:4] = b"hi"
show(from_another_process, "cat mapped")
mapping.flush()
mapping[6:] = b"yo"
mapping.close()
Path("shared").write_bytes(b"only read")
with open("shared", "rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
    show(mapping.read)

Path("one").write_text("1"), Path("two").write_text("22")
show(renameat2, "one", "two", NOREPLACE)
show(renameat2, "one", "three", NOREPLACE)
show(renameat2, "one", "two", EXCHANGE)
show(renameat2, "three", "two", EXCHANGE)
show(renameat2, "three", "two", NOREPLACE | EXCHANGE)
show(os.rename, "two", "four/")
show(os.rename, ".", "four")
show(os.link, "two", "three")
show(os.link, "two", "linked")
show(os.truncate, "three", 4)
show(os.truncate, "missing", 4)
show(os.chmod, "two", 0o644)
show(os.chmod, "missing", 0o644)
show(os.chown, "two", os.getuid(), -1)
show(os.utime, "two", (5, 5))

with open("private", "a+") as opened:
    opened.write("row")
show(from_another_process, "echo again >> /proc/self/cwd/private; exec 1>>private; echo more >> /dev/stdout")
show(read, "private")

"""h5py where flock fails, and who is kept out."""

import errno

import h5py
import pytest

from support.hdf5 import datasets, names

both_versions = pytest.mark.parametrize("python", ["current", "old"])
ERRNOS = (errno.EIO, errno.EBADF, errno.ENOLCK, errno.ENOTSUP)

TRY = """
    import sys
    import h5py

    if "late" in sys.argv:
        import fsshim.auto
    for line in sys.stdin:
        mode, path = line.split()
        try:
            file = h5py.File(path, mode)
            print("answer: open", *file)
        except OSError as error:
            print("answer:", "errno = 11" in str(error) and "unable to lock" in str(error) and "busy" or "failed")
        file = None
"""
HOLD = """
    import sys
    import h5py

    with h5py.File(*sys.argv[1:]):
        print("open")
        input()
"""


def ask(job, mode, path):
    job.send(f"{mode} {path}")
    return job.expect("answer:")[len("answer: ") :]


def with_file(mount):
    with h5py.File(mount.backing / "file.h5", "w") as file:
        file["x"] = 1
    return mount.path / "file.h5"


@both_versions
def test_reading_where_flock_fails(mount, jobs, python):
    mounts = [mount(f"nolocks-{number}") for number in ERRNOS] + [mount("nolocks-37", read_only=True)]
    plain, late = jobs.start(TRY, python=python, shim=False), jobs.start(TRY, "late", python=python, shim=False)
    for each in mounts:
        path = with_file(each)
        assert ask(plain, "r", path) == "failed"
        assert ask(late, "r", path) == "open x"
    late.finish()
    assert [names(each) for each in mounts] == [["file.h5"]] * len(mounts)


def test_reading_where_flock_gives_524(mount, jobs):
    path = with_file(mount("healthy"))
    strace = ["strace", "-f", "--seccomp-bpf", "-o", "/dev/null", "-e", "trace=flock", "-e", "inject=flock:error=524"]
    assert ask(jobs.start(TRY, prefix=strace, shim=False), "r", path) == "failed"
    assert ask(jobs.start(TRY, prefix=strace), "r", path) == "open x"


@both_versions
def test_only_that_file_loses_hdf5s_lock_and_nothing_is_copied(mount, jobs, python):
    nolocks = mount("nolocks-37")
    job = jobs.start(
        """
        import os, sys
        import h5py

        with h5py.File(sys.argv[1], "w") as file, h5py.File(sys.argv[1], "r"), h5py.File("local.h5", "w"):
            file["x"] = 1
            assert h5py.h5f.get_name(file.id).decode() == sys.argv[1]
            assert os.system('test -z "$HDF5_USE_FILE_LOCKING"') == 0
            print("open")
            input()
        """,
        nolocks.path / "file.h5",
        python=python,
    )
    job.expect("open")
    with pytest.raises(BlockingIOError):
        h5py.File(jobs.cwd / "local.h5", "r")
    job.send()
    job.finish()
    assert names(nolocks) == ["file.h5"]
    assert datasets(nolocks.backing / "file.h5") == {"x": 1}


@pytest.mark.parametrize(
    "profile, host, python",
    [
        ("nolocks-37", None, "old"),
        ("nolocks-37", "other", "current"),
        ("hdfs", None, "old"),
        ("rclone", None, "current"),
    ],
)
def test_others_are_refused_as_hdf5_would_refuse_them(mount, jobs, profile, host, python):
    here = mount(profile)
    path = with_file(here)
    there = (mount(profile, backing=here.backing) if host else here).path / "file.h5"
    other = jobs.start(TRY, host=host, python=python)
    for held, answers in [("r+", ["busy", "busy", "busy"]), ("r", ["busy", "busy", "open x"])]:
        holder = jobs.start(HOLD, path, held)
        holder.expect("open")
        assert [ask(other, mode, there) for mode in ("w", "a", "r")] == answers
        holder.send()
        holder.finish()
    assert ask(other, "a", there) == "open x"
    other.finish()
    assert names(here) == ["file.h5"]


@pytest.mark.parametrize("profile", ["nolocks-37", "hdfs"])
def test_readers_that_hdf5_admits_beside_a_writer(mount, jobs, profile):
    done = jobs.run(
        """
        import os, subprocess, sys
        import h5py

        def read_elsewhere(options):
            program = f"import h5py; print(h5py.File({sys.argv[1]!r}, 'r', {options})['x'][0])"
            subprocess.run([sys.executable, "-c", program], check=True)

        with h5py.File(sys.argv[1], "w") as file:
            file["x"] = [1]
            file.flush()
            if os.fork() == 0:  # shares its parent's open file, as the workers of a data loader do
                print(h5py.File(sys.argv[1], "r")["x"][0])
                os._exit(0)
            os.wait()
            read_elsewhere("locking=False")
        with h5py.File(sys.argv[1], "w", libver="latest") as file:
            data = file.create_dataset("x", data=[1], maxshape=(None,))
            file.swmr_mode = True
            data[0] = 2
            data.flush()
            read_elsewhere("swmr=True")
        """,
        mount(profile).path / "file.h5",
    )
    assert done.stdout.split() == ["1", "1", "2"]

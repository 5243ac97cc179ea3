"""flock and lockf keep the kernel's rules on a mount that has neither. A local disk takes the same steps."""

import errno

import pytest

from support.lockers import Locker, names_in, two_hosts
from support.redis_server import redis_server

FAMILIES = ("flock", "lockf")


@pytest.fixture(params=["disk", "files", "redis"])
def lockers(request, mount, jobs, tmp_path):
    """`lockers(family)` gives two processes on one host and a third on another."""
    folders, env = [tmp_path] * 2, {}
    if request.param != "disk":
        folders = [each.path for each in two_hosts(mount, "nolocks-37")]
    if request.param == "redis":
        env["FSSHIM_LOCKS"] = request.getfixturevalue("redis").url
    made = []

    def make(family):
        places = [(folders[0], "a"), (folders[0], "a"), (folders[1], "b")]
        made.extend(Locker(jobs, folder / "é #?.lock", family, host=host, env=env) for folder, host in places)
        return made[-3:]

    yield make
    stderr = "".join(locker.job.finish(check=False).stderr for locker in made)
    assert "LOST" not in stderr and "Traceback" not in stderr
    assert request.param != "disk" or stderr == ""
    assert names_in(folders[0]) == ["é #?.lock"]


@pytest.fixture(scope="module")
def redis():
    with redis_server() as server:
        yield server


def kinds_open_to(*rivals):
    answers = {tuple(kind for kind in ("SH", "EX") if rival.can_lock(kind)) for rival in rivals}
    assert len(answers) == 1, "the hosts disagree"
    return answers.pop()


def wait_until_free(*rivals):
    """A close from C is noticed a moment later, which on a busy machine is too late for a single try."""
    for rival in rivals:
        rival.do("lock(file, EX); lock(file, UN)")


@pytest.mark.parametrize("family", FAMILIES)
def test_kinds_conversion_and_release(lockers, family):
    holder, near, far = lockers(family)
    holder.do("lock(file, EX)")
    holder.do("lock(file, EX | NB)")
    assert kinds_open_to(near, far) == ()
    holder.do("lock(file, SH)")
    assert kinds_open_to(near, far) == ("SH",)
    holder.do("lock(file, EX | NB)")
    assert kinds_open_to(near, far) == ()
    holder.do("lock(file, UN); lock(file, UN)")
    assert kinds_open_to(near, far) == ("SH", "EX")

    for rival in (near, far):
        holder.do("lock(file, SH)")
        rival.do("lock(file, SH)")
        assert holder.ask("lock(file, EX | NB)") == "busy"
        # A failed upgrade costs flock its shared lock, and lockf nothing.
        assert rival.can_lock("EX") == (family == "flock")
        rival.do("lock(file, SH)")
        holder.begin("lock(file, EX)")
        rival.do("lock(file, UN)")
        assert holder.result() == "ok"
        assert not rival.can_lock("SH")
        holder.do("lock(file, UN)")

    holder.do("fd = os.open(path, os.O_RDWR); lock(fd, EX); os.close(fd)")
    assert kinds_open_to(near, far) == ("SH", "EX")
    holder.do("file.close(); file = open(path, 'a+')")  # for the lowest number, which the first open need not get
    holder.do("lock(file, EX); number = file.fileno(); file.close(); file = open(path, 'a+')")
    holder.do("assert file.fileno() == number")
    wait_until_free(near, far)
    near.do("lock(file, EX)")
    assert not holder.can_lock("SH")

    # Death frees it for this host at once, long before the lease is over.
    near.job.kill()
    near.job.wait()
    holder.do("lock(file, EX | NB)")

    # Not an OSError, which redis-py would take for a broken connection if it came in the middle of a request.
    far.do("signal.signal(signal.SIGALRM, lambda *_: exec('raise RuntimeError'))")
    assert far.ask("signal.setitimer(signal.ITIMER_REAL, 0.2); lock(file, EX)") == "RuntimeError", "it ends a wait"
    holder.job.finish()
    assert far.can_lock()


def test_flock_belongs_to_the_description(lockers):
    holder, near, far = lockers("flock")
    holder.do("lock(file, EX); other = open(path)")
    assert holder.ask("lock(other, SH | NB)") == "busy"
    holder.do("lock(other, UN); twin = os.dup(file.fileno()); file.close(); lock(twin, EX | NB)")
    assert kinds_open_to(near, far) == ()
    holder.do("last = os.dup(twin); lock(last, UN)")
    assert kinds_open_to(near, far) == ("SH", "EX")
    holder.do("lock(last, EX); os.close(last)")
    assert kinds_open_to(near, far) == ()
    holder.do("os.close(twin)")
    wait_until_free(near, far)

    fork = "reading, writing = os.pipe(); child = os.fork(); child or (os.read(reading, 1), {}, os._exit(0))".format
    reap = "os.write(writing, b'.'); assert os.waitpid(child, 0)[1] == 0"
    holder.do("file = open(path); lock(file, EX);" + fork("file.close()"))
    holder.do(reap)
    assert kinds_open_to(near, far) == (), "a child's exit leaves the lock to its parent"
    holder.do(fork("None"))
    holder.do("file.close(); time.sleep(0.1)")
    assert kinds_open_to(near, far) == (), "a parent's close leaves the lock to its child"
    holder.do(reap)
    wait_until_free(near, far)
    holder.do("file = open(path); lock(file, EX);" + fork("lock(file, UN)"))
    holder.do(reap)
    assert kinds_open_to(near, far) == ("SH", "EX"), "a child's unlock ends it for both"
    holder.do("lock(file, EX | NB)")
    assert kinds_open_to(near, far) == ()


def test_lockf_belongs_to_the_process(lockers):
    holder, near, far = lockers("lockf")
    holder.do("lock(file, EX); other = open(path, 'a+'); lock(other, EX | NB)")
    holder.do("child = os.fork(); child or (lock(file, UN), os._exit(0)); os.waitpid(child, 0)")
    assert kinds_open_to(near, far) == ()
    holder.do("lock(other, UN); reader = open(path)")
    assert kinds_open_to(near, far) == ("SH", "EX")
    assert holder.ask("lock(reader, EX)") == "EBADF"

    # Two upgrades would wait for each other. Whichever comes second is told, and lets go.
    for locker in (holder, far):
        locker.do("lock(file, SH)")
    for locker in (holder, far):
        locker.begin("exec('try: lock(file, EX)\\nfinally: lock(file, UN)')")
    assert {holder.result(), far.result()} == {"ok", errno.errorcode[errno.EDEADLK]}

    request = "struct.pack('hhllhh', fcntl.{}, 0, 0, 0, 0, 0)".format
    holder.do(f"asked = {request('F_WRLCK')}; assert fcntl.fcntl(file, fcntl.F_SETLKW, asked) == asked")
    assert far.ask(f"fcntl.fcntl(file, fcntl.F_SETLK, {request('F_RDLCK')})") == "busy"
    assert kinds_open_to(near, far) == ()
    holder.do(f"fcntl.fcntl(file, fcntl.F_SETLK, {request('F_UNLCK')})")
    assert kinds_open_to(near, far) == ("SH", "EX")


def test_many_threads_and_forked_workers_lose_no_update(mount, jobs):
    code = """
        import fcntl, os, sys, threading, time

        path = sys.argv[1]

        def count(lock, file, times):
            for _ in range(times):
                lock(file, fcntl.LOCK_EX)
                size = os.path.getsize("count")
                time.sleep(0.001)
                os.truncate("count", size + 1)
                lock(file, fcntl.LOCK_UN)

        open("count", "w").close()
        # More than there are tags to tell descriptions apart by.
        threads = [threading.Thread(target=count, args=[fcntl.flock, open(path, "a"), 2]) for _ in range(80)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        print(os.path.getsize("count"))

        opened_before_the_fork = open(path, "a")
        for _ in range(4):
            if not os.fork():
                count(fcntl.lockf, opened_before_the_fork, 25)
                os._exit(0)
        assert [os.wait()[1] for _ in range(4)] == [0] * 4
        print(os.path.getsize("count"))
    """
    folder = mount("nolocks-38")
    assert jobs.run(code, folder.path / "lock").stdout.split() == ["160", "260"]
    assert names_in(folder.backing) == ["lock"]


def test_byte_ranges_are_honoured_or_refused(mount, jobs):
    refusing = Locker(jobs, mount("nolocks-95").path / "f", "lockf")
    request = "struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, {}, {}, 0)".format
    for call in [
        "lock(file, EX, 10, 5)",
        "lock(file, EX, 0, 5)",
        f"fcntl.fcntl(file, fcntl.F_SETLKW, {request(5, 10)})",
        f"fcntl.fcntl(file, fcntl.F_GETLK, {request(0, 0)})",
        f"fcntl.fcntl(file, fcntl.F_OFD_SETLK, {request(0, 0)})",
    ]:
        assert refusing.ask(call) == "ENOLCK"
        assert "lock it whole" in refusing.message

    path = mount("gcsfuse", subtype="gcsfuse").path / "f"
    first, second = Locker(jobs, path, "lockf"), Locker(jobs, path, "lockf")
    first.do("lock(file, EX, 10, 0)")
    assert second.ask("lock(file, EX | NB, 10, 5)") == "busy"
    assert not second.can_lock()
    second.do("lock(file, EX | NB, 10, 10)")
    assert "byte ranges on this host only" in first.job.finish().stderr


def test_bad_arguments_raise_as_they_do_on_a_disk(mount, jobs, tmp_path):
    code = """
        import fcntl, os, sys

        file = open(sys.argv[1], "a+")
        closed = open(sys.argv[1])
        closed.close()
        for call, *arguments in [
            (fcntl.flock, file, 0), (fcntl.flock, file, 3), (fcntl.flock, file, "2"), (fcntl.flock, closed, 2),
            (fcntl.flock, -1, 2), (fcntl.flock, 999, 2), (fcntl.flock, sys.argv[1], 2), (fcntl.flock, file),
            (fcntl.flock, os.open(sys.argv[1], os.O_PATH), 2), (fcntl.lockf, file, 0), (fcntl.lockf, file, 12),
            (fcntl.fcntl, file, fcntl.F_SETLK), (fcntl.fcntl, file, fcntl.F_SETLK, 0), (fcntl.fcntl, file, "6"),
        ]:
            try:
                print(call(*arguments))
            except Exception as error:
                print(type(error).__name__, getattr(error, "errno", ""))
    """
    native = jobs.run(code, tmp_path / "f", shim=False).stdout
    assert jobs.run(code, mount("nolocks-37").path / "f").stdout == native


def test_a_lock_follows_its_folder_and_does_not_keep_it(mount, jobs):
    here, there = two_hosts(mount, "nolocks-37")
    (here.path / "old").mkdir()
    holder = Locker(jobs, here.path / "old" / "f", host="a", env={"FSSHIM_LEASE": 6})
    holder.do(f"lock(file, EX); os.chdir({str(here.path)!r}); os.rename('old', 'new')")
    rival = Locker(jobs, there.path / "new" / "f", host="b")
    assert not rival.can_lock()
    holder.do("lock(file, UN)")
    assert names_in(here.backing) == ["new", "new/f"]
    rival.job.finish()

    holder.do("root = os.open('.', os.O_RDONLY); lock(root, EX); lock(root, UN)")
    holder.do("file = open('new/f'); lock(file, EX); import shutil; shutil.rmtree('new'); time.sleep(1.2)")
    assert "LOST" not in holder.job.finish().stderr
    assert names_in(here.backing) == []


def test_a_file_that_is_never_closed_is_written_before_its_lock_ends(mount, jobs):
    folder = mount("nolocks-37")
    holder = Locker(jobs, folder.path / "f")
    holder.do("lock(file, EX); file.write('last words')")
    folder.reset()
    holder.job.finish()
    assert [change.path for change in folder.log if change.kind in ("write", "rmdir")][0] == "f"
    assert (folder.backing / "f").read_text() == "last words"


def test_unusual_owners(mount, jobs):
    folder = mount("nolocks-37")
    holder, rival = (Locker(jobs, folder.path / "f") for _ in range(2))

    holder.do("fcntl.lockf(file, EX); lock(file, EX); lock(file, UN); time.sleep(0.1)")
    assert rival.can_lock() and rival.ask("fcntl.lockf(file, EX | NB)") == "busy", "the families are independent"
    holder.do("fcntl.lockf(file, UN); lock(open(path), EX)")
    wait_until_free(rival)

    holder.do("fd = os.open(path, os.O_RDONLY); lock(fd, EX); twin = os.dup(fd)")
    holder.do("os.rename(path, path + '2'); os.close(fd); os.rename(path + '2', path)")
    assert not rival.can_lock()
    holder.do("os.close(twin); lock(file, EX); os.unlink(path); lock(file, UN)")
    assert names_in(folder.backing) == []

    # A daemon closes every descriptor, and its own files then get the numbers that fsshim had.
    holder.do("file = open(path, 'a'); lock(file, EX)")
    daemon = "os.closerange(3, 64); own = [os.open('.', 0) for _ in range(20)]; time.sleep(0.2); [*map(os.fstat, own)]"
    holder.do(f"child = os.fork(); child or (exec({daemon!r}), os._exit(0)); assert os.waitpid(child, 0)[1] == 0")
    rival.do("file = open(path)")
    assert not rival.can_lock()


def test_a_full_mount_still_locks_this_host_and_a_broken_one_raises(mount, jobs):
    folder = mount("nolocks-37")
    holder, rival = (Locker(jobs, folder.path / "f") for _ in range(2))
    assert holder.can_lock()
    for step in (1, 2):
        with folder.fail(errno.EIO, at=step, kinds="mkdir"):
            assert holder.ask("lock(file, EX)") == "EIO"
        assert names_in(folder.backing) == ["f"]
        with folder.fail(errno.ENOSPC, at=step, kinds="mkdir"):
            holder.do("lock(file, EX)")
        assert not rival.can_lock()
        holder.do("lock(file, UN)")
    assert "(No space left on device); locks in it exclude this host only" in holder.job.finish().stderr


def test_a_close_while_the_watcher_is_ending_another_lock(mount, jobs):
    folder = mount("nolocks-37")
    holder = Locker(jobs, folder.path / "f")
    holder.do("first = os.open(path, os.O_RDONLY); lock(first, EX)")
    holder.do("other = os.open(path + '2', os.O_CREAT); lock(other, EX)")
    with folder.pause(kinds="rmdir", path=".fsshim-lock-*/v1.*") as ending:
        holder.do("import posix; posix.close(first)")  # past the patches, as from C
        ending.wait()
        holder.do("os.close(other)")
    holder.job.finish()
    assert names_in(folder.backing) == ["f", "f2"]


def test_a_holder_of_the_whole_file_can_still_use_the_kernels_byte_ranges(mount, jobs):
    locker = Locker(jobs, mount("gcsfuse", subtype="gcsfuse").path / "f", "lockf")
    locker.do("lock(file, EX); lock(file, UN, 10, 5); lock(file, EX, 10, 5); lock(file, UN)")


@pytest.mark.parametrize("profile, family", [("nolocks-37", "flock"), ("gcsfuse-defaults", "lockf"), ("hdfs", "flock")])
def test_a_lock_goes_with_its_file_when_that_is_renamed(mount, jobs, profile, family):
    folder = mount(profile)
    (folder.backing / "log").write_text("old")
    holder = Locker(jobs, folder.path / "log", family, mode="r+")
    holder.do("lock(file, EX); os.rename(path, path + '.1'); new = open(path, 'w'); lock(new, EX | NB)")
    rival = Locker(jobs, folder.path / "log.1", family, mode="r")
    assert not rival.can_lock("SH")
    holder.do("lock(file, UN); new.close()")
    assert rival.can_lock("SH")
    holder.job.finish()
    assert names_in(folder.backing) == ["log", "log.1"]

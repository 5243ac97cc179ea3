"""Locks on the real clients that have rules of their own: gcsfuse's versions, and SMB's mandatory locks."""

APPEND = """
    import fcntl, sys

    for _ in sys.stdin:
        with open(sys.argv[1], "a+") as file:
            print("open")
            input()
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            print(len(file.readlines()), file=file)
        print("closed")
"""


def test_each_holder_finds_the_version_that_the_last_one_wrote(real):
    bucket = real("gcsfuse")
    hosts = [
        bucket.jobs.start(APPEND, path / "rows", host=host) for path, host in zip((bucket.path, bucket.other), "ab")
    ]
    for _ in range(3):
        for step in "open", "closed":
            for host in hosts:
                host.send()
                host.expect(step)
    for host in hosts:
        host.finish()
    assert (bucket.stored() / "rows").read_text().split() == list("012345")


MANDATORY = """
    import fcntl, sys

    def kinds_open_to(lock):
        kinds = []
        for kind in "SH", "EX":
            with open(sys.argv[2], "r+") as file:
                try:
                    lock(file, getattr(fcntl, f"LOCK_{kind}") | fcntl.LOCK_NB)
                    lock(file, fcntl.LOCK_UN)
                    kinds.append(kind)
                except (BlockingIOError, PermissionError):
                    pass
        return kinds

    def check(lock, kinds):
        assert kinds_open_to(lock) == kinds_open_to(lock.__wrapped__) == kinds
        with open(sys.argv[1], "a") as file:
            file.write("row ")

    open(sys.argv[1], "w").close()
    for lock, mode in (fcntl.flock, "r"), (fcntl.flock, "a"), (fcntl.lockf, "r+"):
        with open(sys.argv[1], mode) as holder:
            lock(holder, fcntl.LOCK_EX)
            check(lock, [])
            lock(holder, fcntl.LOCK_UN)
            lock(holder, fcntl.LOCK_SH)
            check(lock, ["SH"])
            lock(holder, fcntl.LOCK_UN)
        check(lock, ["SH", "EX"])
"""


def test_a_lock_on_smb_excludes_other_locks_and_no_write(real):
    share = real("smb")
    share.jobs.run(MANDATORY, share.path / "f", share.other / "f")
    assert (share.stored() / "f").read_text() == "row " * 9

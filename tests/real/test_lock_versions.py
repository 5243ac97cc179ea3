"""A file that is locked through the descriptor which updates it, by two hosts on real gcsfuse."""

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

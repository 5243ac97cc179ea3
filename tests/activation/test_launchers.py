"""Activation reaches the workers that a launcher starts."""

WORKER = """
import fcntl, os, sys

with open(sys.argv[1], "a") as file:
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(f"rank {os.environ['RANK']} locked\\n")
    except OSError as error:
        file.write(f"errno {error.errno}\\n")
"""


def test_torchrun(mount, jobs):
    folder = mount("nolocks-37")

    def launch(name, *before, **options):
        # A file for the rendezvous, since torch's own store listens on every interface.
        store = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={jobs.cwd / name}"]
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *store]
        env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
        return jobs.start_python(*before, *torchrun, jobs.script(WORKER), folder.path / name, env=env, **options)

    fsshim_run = ["-m", "fsshim", "run", "--", "python"]
    for job in [launch("plain", shim=False), launch("variable"), launch("command", *fsshim_run, shim=False)]:
        job.finish()
    assert (folder.backing / "plain").read_text() == "errno 37\n" * 2
    for name in ("variable", "command"):
        assert sorted((folder.backing / name).read_text().splitlines()) == ["rank 0 locked", "rank 1 locked"]

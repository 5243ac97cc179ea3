"""torch.distributed.checkpoint, with ranks that do and do not share a disk."""

RANKS = """
    import os, sys, torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as checkpoint
    import fsshim

    rank = int(os.fork() == 0)
    if rank:
        fsshim.uninstall()  # it would leave the coordinator waiting in any call that fsshim added
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    for folders in sys.argv[1:]:
        os.chdir(folders.split(",")[rank])
        checkpoint.save({f"of rank {rank}": torch.ones(4)}, checkpoint_id="step")
        dist.barrier()
    dist.destroy_process_group()
    if not rank:
        assert os.wait()[1] == 0
"""


def test_the_coordinator_names_the_shards_that_it_cannot_see(mount, jobs, tmp_path):
    def folders(name):
        paths = [tmp_path / name / part for part in ("first", "second", "shared")]
        for path in paths:
            path.mkdir(parents=True)
        return paths

    options = {"env": {"GLOO_SOCKET_IFNAME": "lo"}, "timeout": 280}
    first, second, _ = folders("plain")
    assert "distcp" not in jobs.run(RANKS, f"{first},{second}", shim=False, cwd=first, **options).stderr
    assert not (first / "step" / "__1_0.distcp").exists()

    first, second, shared = folders("shimmed")
    one_host = mount("negative-cache")
    another = mount("negative-cache", backing=one_host.backing)
    pairs = f"{shared},{shared}", f"{one_host.path},{another.path}", f"{first},{second}"
    (line,) = [line for line in jobs.run(RANKS, *pairs, **options).stderr.splitlines() if "fsshim:" in line]
    assert all(text in line for text in (str(first), "__1_0.distcp", "all ranks share")) and "__0_0" not in line
    assert (one_host.backing / "step" / "__1_0.distcp").exists()

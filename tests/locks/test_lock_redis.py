"""Redis as it is deployed: hosts that name one store differently, failover, and clusters."""

import pytest

from support.environments import program
from support.lockers import Locker, names_in, two_hosts
from support.redis_server import redis_server
from support.waiting import eventually

KEYS = """
import sys
from fsshim.filesystem import host, mounts
from fsshim.locks import redis

def keys(kind):
    mounts.mount_of = lambda _: mounts.Mount(f"1 1 0:1 / /mnt rw - {kind} store rw")
    return redis.keys_for("/mnt/f", "flock")

for ours, theirs in sys.argv[1:], sys.argv[:0:-1]:
    assert keys(ours) == keys(theirs)
    # The only key that the first release uses.
    assert f"fsshim:v1:flock:{host.digest(theirs, '/f')}" in keys(ours)
"""


def check_exclusion(first, second):
    for holder, rival in (first, second), (second, first):
        holder.do("lock(file, EX)")
        assert not rival.can_lock("SH")
        holder.do("lock(file, SH)")
        assert rival.can_lock("SH") and not rival.can_lock("EX")
        holder.do("lock(file, UN)")
        assert rival.can_lock("EX")


@pytest.mark.parametrize("types", [("nfs", "nfs4"), ("cifs", "smb3"), ("fuse", "fuse.gcsfuse")])
def test_each_name_of_a_type_has_the_keys_of_the_others(jobs, types):
    jobs.run(KEYS, *types, shim=False)


def test_a_pod_and_a_virtual_machine_exclude_each_other(mount, jobs):
    machine = mount("healthy", subtype="gcsfuse")
    pod = mount("healthy", backing=machine.backing, fsname="bucket")
    with redis_server() as server:
        env = {"FSSHIM_LOCKS": server.url}
        check_exclusion(
            *(Locker(jobs, m.path / "f", "lockf", host=h, env=env) for m, h in [(machine, "a"), (pod, "b")])
        )
        assert server.ask("DBSIZE") == "0"


def test_a_lock_outlasts_a_failover_and_a_lost_connection(mount, jobs):
    with redis_server("--repl-diskless-sync-delay", 0) as old, redis_server(
        "--replicaof", "127.0.0.1", old.port
    ) as new:
        env = {"FSSHIM_LOCKS": old.url, "FSSHIM_LEASE": 300}
        holder, rival = (Locker(jobs, each.path / "f", env=env) for each in two_hosts(mount, "healthy"))
        assert rival.can_lock()
        holder.do("lock(file, EX)")
        assert eventually(lambda: new.ask("DBSIZE") == old.ask("DBSIZE"))
        new.ask("REPLICAOF", "NO", "ONE")
        old.ask("REPLICAOF", "127.0.0.1", new.port)
        assert not rival.can_lock()
        holder.do("lock(file, UN)")
        assert new.ask("DBSIZE") == "0"
        assert eventually(lambda: old.ask("DBSIZE") == "0")
        new.ask("CLIENT", "KILL", "TYPE", "normal")
        check_exclusion(holder, rival)

        # A daemon closes every descriptor, and then its own files get the sockets' numbers.
        holder.do(
            "old = file; os.closerange(3, 64); own = [os.open(path, os.O_RDWR) for _ in range(20)]; file = own[-1]"
        )
        check_exclusion(holder, rival)
        holder.do("assert len({os.fstat(each).st_ino for each in own}) == 1")
        assert "fsshim:" not in rival.job.finish().stderr


def test_two_stores_with_one_path_have_two_locks(mount, jobs):
    source, results = mount("healthy"), mount("healthy")
    code = """
        import h5py, sys
        with h5py.File(sys.argv[1], "w") as file:
            file["x"] = [1]
        with h5py.File(sys.argv[1]) as old, h5py.File(sys.argv[2], "w") as new:
            new["x"] = old["x"][:] + 1
    """
    with redis_server() as server:
        env = {"FSSHIM_LOCKS": server.url}
        jobs.run(code, source.path / "data.h5", results.path / "data.h5", env=env)
        again = mount("healthy", backing=source.backing)
        holder, other, same = (Locker(jobs, each.path / "data.h5", env=env) for each in (source, results, again))
        holder.do("lock(file, EX)")
        other.do("lock(file, EX | NB)")
        assert not same.can_lock("SH")
        assert not Locker(jobs, results.path / "data.h5", host="b", env=env).can_lock("SH")
    assert names_in(source.backing) == names_in(results.backing) == ["data.h5"]


def test_the_oldest_server_and_one_that_knows_no_hello(mount, jobs):
    with redis_server("--rename-command", "HELLO", "", program=program("redis62", "redis-server")) as server:
        env = {"FSSHIM_LOCKS": server.url}
        check_exclusion(*(Locker(jobs, each.path / "f", env=env) for each in two_hosts(mount, "healthy")))


def test_a_cluster(mount, jobs):
    folders = two_hosts(mount, "healthy")
    with redis_server(cluster=True) as first, redis_server(cluster=True) as second:
        first.ask("CLUSTER", "ADDSLOTS", 0)
        second.ask("CLUSTER", "ADDSLOTS", *range(1, 16384))
        first.ask("CLUSTER", "MEET", "127.0.0.1", second.port, second.ask("CONFIG", "GET", "cluster-port").split()[1])
        assert eventually(lambda: all("cluster_state:ok" in node.ask("CLUSTER", "INFO") for node in (first, second)))
        urls = [first.url, second.url]
        check_exclusion(*(Locker(jobs, m.path / "f", env={"FSSHIM_LOCKS": url}) for m, url in zip(folders, urls)))
        mistaken = Locker(jobs, folders[0].path / "f", env={"FSSHIM_LOCKS": first.url[:-1] + "1"})
        assert mistaken.ask("lock(file, EX)") == "ENOLCK" and "only database 0" in mistaken.message

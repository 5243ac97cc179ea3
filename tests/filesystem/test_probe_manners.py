"""The probe asks only what is needed, is not fooled, and does not disturb the job that it serves."""

import errno
import json
import os
import signal

import h5py
import pytest

from support.circumstances import AS_A_USER, NOBODY, require_root
from support.trees import contents

MISSING = "import sys; from fsshim.filesystem import probe; print(*probe.missing(sys.argv[1], *sys.argv[2:]))"
UPDATE = """
    import sys
    def update(name):
        with open(f"{sys.argv[1]}/{name}", "r+") as file:
            file.write("x")
"""


def missing(jobs, folder, *names, **options):
    return jobs.run(MISSING, folder / "file", *names, shim=False, **options).stdout.split()


def probes_in(m):
    return [
        change for change in m.log if change.kind == "mkdir" and os.path.basename(change.path).startswith(".fsshim-p")
    ]


def with_files(m, *names):
    for name in names:
        (m.backing / name).write_text("abc")
    return m


def test_only_what_was_asked_is_probed_and_other_processes_know_it(mount, jobs):
    m = mount("hdfs")
    assert missing(jobs, m.path, "replace", "replace") == ["replace"] * 2
    made = [os.path.basename(change.path) for change in m.log if change.kind == "create"]
    # HDFS says EIO, which is believed only when it comes back.
    assert made == [f"replace{again}{which}" for again in ("", "-try2", "-try3") for which in ("-2", "")]
    m.reset()
    code = """
        import sys
        from fsshim.filesystem import probe
        print([probe.known(sys.argv[1], name) for name in ("replace", "unlink", "append", "rename")])
    """
    done = jobs.run(code, m.path / "file", shim=False, env={"FSSHIM_ASSUME": f"{m.path}=no-rename"})
    assert done.stdout == "[False, True, None, False]\n"
    assert not m.counts.keys() - {"getattr", "releasedir"}  # the setting's folder is resolved


def test_what_is_known_of_a_kind_spares_the_probe(mount, jobs):
    m = mount("hdfs-defaults", subtype="fuse_dfs")
    m.reset()
    assert missing(jobs, m.path, "rename", "replace", "update", "flock") == ["replace", "update"]
    assert not m.counts


def test_64_ranks_that_start_together_ask_once(mount, jobs):
    m = mount("hdfs")
    code = """
        import os, sys
        from fsshim.filesystem import probe
        gate, opener = os.pipe()
        for rank in range(64):
            if not os.fork():
                os.close(opener)
                os.read(gate, 1)
                os._exit(probe.missing(f"{sys.argv[1]}/{rank}", "update", "append") != ["update"])
        os.close(opener)
        assert not any([os.wait()[1] for _ in range(64)])
    """
    jobs.run(code, m.path, shim=False)
    assert len(probes_in(m)) == 1


def test_hdf5_on_hdfs_with_its_caches(mount, jobs):
    m = mount("hdfs-defaults")
    code = """
        import h5py, sys
        for number in range(3):
            with h5py.File(sys.argv[1], "a") as file:
                file[f"set{number}"] = [number] * 1000
    """
    assert jobs.run(code, m.path / "plain.h5", shim=False, check=False).returncode
    jobs.run(code, m.path / "data.h5")
    with h5py.File(m.backing / "data.h5") as file:
        assert {name: file[name][-1] for name in file} == {"set0": 0, "set1": 1, "set2": 2}


def test_a_refusal_that_rights_cannot_explain_is_unsupported(mount, jobs):
    m = mount("healthy", rename=errno.EACCES, reopen=errno.EACCES, chmod=errno.ENOENT)
    assert missing(jobs, m.path, "rename", "append", "chmod", "utime") == ["rename", "append", "chmod"]
    m = mount("healthy", upload=errno.EACCES)
    assert missing(jobs, m.path, "rename", "read-back", "unlink") == [] and contents(m.backing) == {}


@pytest.mark.parametrize("fsname", ["mountpoint-s3", "unheard-of"])
def test_a_new_empty_folder_outlives_the_probe(mount, jobs, fsname):
    m = mount("s3", fsname=fsname, out_of_view=True)
    (m.path / "run/1").mkdir(parents=True)
    assert missing(jobs, m.path / "run/1", "unlink", "overwrite", "unlink-open") == [] and probes_in(m)
    assert contents(m.path) == {"run": None, "run/1": None}


def test_mountpoint_without_delete_keeps_few_objects(mount, jobs):
    m = mount("s3", unlink=errno.EPERM, out_of_view=True)
    assert missing(jobs, m.path, "unlink") == ["unlink"] and missing(jobs, m.path, "overwrite") == []
    assert len(os.listdir(m.backing)) == 1 and len(contents(m.backing)) < 10


@pytest.mark.parametrize("forger", ["owner", "mode", "link"])
def test_answers_that_another_user_could_have_written_are_ignored(mount, jobs, forger):
    first = mount("sequential-nodelete")
    assert missing(jobs, first.path, "append") == ["append"]
    (answers,) = first.backing.glob(".fsshim-probe-*/answers*")
    answers.write_text(json.dumps(dict.fromkeys(json.loads(answers.read_text()), {"works": True})))
    if forger == "owner":
        require_root()
        os.chown(answers, NOBODY, NOBODY)
    elif forger == "mode":
        answers.parent.chmod(0o777)
    else:
        answers.symlink_to(answers.rename(answers.with_name("elsewhere")).name)
    assert missing(jobs, mount("sequential-nodelete", backing=first.backing).path, "append") == ["append"]


def test_two_greenlets_probe_at_once(mount, jobs):
    m = with_files(mount("healthy"), "a", "b")
    code = f"""
    from gevent import joinall, monkey, spawn
    monkey.patch_all(){UPDATE}
    joinall([spawn(update, name) for name in "ab"], raise_error=True)
    """
    jobs.run(code, m.path, python="extras")
    assert contents(m.backing) == {"a": b"xbc", "b": b"xbc"} and probes_in(m)


def test_the_job_gets_no_sigchld_and_the_prober_imports_nothing_of_the_jobs(mount, jobs):
    m = with_files(mount("healthy"), "a")
    for name in ("select", "fcntl", "mmap", "json", "sitecustomize"):
        (jobs.cwd / f"{name}.py").write_text(f"open('{jobs.cwd}/imported', 'w')")
    code = f"""{UPDATE}
    import os, signal, time
    os.environ["PYTHONPATH"] = os.getcwd()
    signal.signal(signal.SIGCHLD, lambda *_: print("SIGCHLD"))
    update("a")
    time.sleep(0.2)
    """
    assert jobs.run(code, m.path).stdout == "" and probes_in(m) and not (jobs.cwd / "imported").exists()


@pytest.mark.parametrize("prelude", ["pass", "sys.executable = ''"], ids=["apart", "in-the-job"])
def test_a_user_with_a_strict_umask(mount, jobs, prelude):
    m = mount("hdfs", permissions=True)
    code = f"import os, sys; os.umask(0o177); {prelude}; {MISSING}"
    for _ in range(2):
        done = jobs.run(code, m.path / "file", "update", "rename-directory", prefix=AS_A_USER, shim=False)
        assert done.stdout == "update\n"
    assert len(probes_in(m)) == 1 and contents(m.backing) == {}


@pytest.mark.parametrize("prelude", ["pass", "sys.executable = ''"], ids=["apart", "in-the-job"])
def test_a_time_out_reaches_the_job(mount, jobs, prelude):
    m = mount("hdfs")
    code = f"""
        import os, signal, sys
        from fsshim.filesystem import probe
        def time_out(*_):
            raise TimeoutError
        signal.signal(signal.SIGUSR1, time_out)
        {prelude}
        try:
            probe.missing(sys.argv[1], "update")
        except TimeoutError:
            print("timed out", probe.missing(sys.argv[1], "update"))
    """
    with m.pause(kinds="write") as pause:
        job = jobs.start(code, m.path / "file", shim=False)
        pause.wait()
        job.send_signal(signal.SIGUSR1)
    assert job.finish().stdout == "timed out ['update']\n"


def test_locks_are_tested_without_dev_fd(mount, jobs):
    script = "mount -t tmpfs none /mnt && for n in null zero; do touch /mnt/$n; mount --bind /dev/$n /mnt/$n; done"
    script += ' && mount --rbind /mnt /dev && ! test -e /dev/fd && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh"]
    assert missing(jobs, mount("nolocks-37").path, "flock", "fcntl", prefix=prefix) == ["flock", "fcntl"]

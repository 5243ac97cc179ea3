"""A file that is open can be deleted and replaced. What has to stay is hidden, and cleared later."""

import errno
import os

import pytest

from support.real_jobs import PATIENCE, PROGRAMS
from support.trees import contents
from support.waiting import eventually

PROGRAM = PROGRAMS / "open_files.py"
IN_MOUNT = "import os, shutil, sys; os.chdir(sys.argv[1])\n"
FRESH_RUN = IN_MOUNT + "shutil.rmtree('top/run'); os.mkdir('top/run'); assert os.listdir('top') == ['run']"
FILES = {
    "replace": {"labels": b"new"},
    "reuse_the_name": {"log": b"new"},
    "onto_an_emptied_folder": {"run/file": b"new"},
    "move_the_folder": {"done/sub/log": b"old"},
}
STORED = {
    f"{case}-{reader}/{name}": data
    for case, files in FILES.items()
    for name, data in files.items()
    for reader in ("the_caller", "another_program")
}


def failures(done):
    results = dict(line.split() for line in done.stdout.splitlines())
    assert len(results) >= 14
    return {name for name, result in results.items() if result != "ok"}


def assert_clean(folder):
    found = contents(folder)
    assert {name: data for name, data in found.items() if data is not None} == STORED
    assert not [name for name in found if "/." in name]


@pytest.mark.timeout(2 * PATIENCE)
@pytest.mark.parametrize("kind", ["nfs4", "smb"])
def test_real_clients(real, kind):
    def run(share, **options):
        return share.jobs.python(PROGRAM, share.path, timeout=PATIENCE, **options)

    plain = failures(run(real(kind), shim=False))
    assert "fresh_run-another_program" in plain and ("replace-the_caller" in plain or kind != "smb")
    share = real(kind)
    done = run(share)
    assert not failures(done), done.stderr
    assert_clean(share.stored())
    # Last, because the other host's SMB client can keep a deleted file open until it is unmounted.
    done = share.jobs.python(PROGRAM, share.path, share.other, timeout=PATIENCE)
    assert done.stdout.split()[1] == "ok", done.stderr


@pytest.mark.timeout(2 * PATIENCE)
def test_polling_on_real_nfs(real):  # here, to share the guest
    for shim in False, True:
        share = real("nfs4")
        done = share.jobs.python(PROGRAMS / "polling.py", share.path, share.other, shim=shim, timeout=PATIENCE)
        assert bool(int(done.stdout)) != shim


@pytest.mark.parametrize(
    "profile, options",
    [("nfs-silly", {}), ("smb-open", {}), ("smb-open", {"rename_onto_open": errno.EBUSY, "unlink_busy": errno.EBUSY})],
)
def test_models(profile, options, mount, jobs):
    assert "fresh_run-another_program" in failures(jobs.python(PROGRAM, mount(profile, **options).path, shim=False))
    m = mount(profile, **options)
    done = jobs.python(PROGRAM, m.path)
    assert not failures(done), done.stderr
    assert_clean(m.backing)


def test_an_assumption_leads_to_the_same_cure(jobs, tmp_path):
    done = jobs.python(PROGRAM, tmp_path, env={"FSSHIM_ASSUME": f"{tmp_path}=no-unlink-open,no-replace-open"})
    assert not failures(done) and "hiding it until it is closed" in done.stderr
    assert_clean(tmp_path)


@pytest.mark.parametrize("profile", ["nfs-silly", "smb-open"])
@pytest.mark.parametrize("way", ["a later call", "recover", "recover PATH"])
def test_what_outlasts_the_job_is_cleared_later(profile, way, mount, jobs):
    m = mount(profile)
    (m.backing / "top/run").mkdir(parents=True)
    (m.backing / "top/run/events").write_text("old")

    def clear():
        if way == "a later call":
            return jobs.run(IN_MOUNT + "os.mkdir('other'); os.rmdir('other')", m.path)
        return jobs.cli("recover", *[m.path] * (way != "recover"))

    with open(m.path / "top/run/events") as reader:
        jobs.run(FRESH_RUN, m.path)
        clear()
        assert reader.read() == "old" and len(os.listdir(m.backing / "top")) == 2
    m.reset()
    jobs.run(IN_MOUNT + "assert [files for _, _, files in os.walk('.')] == [[]] * 3", m.path)
    assert m.log == []
    assert eventually(lambda: clear() and contents(m.backing) == {"top": None, "top/run": None})


@pytest.mark.parametrize("profile", ["nfs-silly", "smb-open"])
def test_it_does_not_keep_another_job_from_removing_the_parent(profile, mount, jobs):
    m = mount(profile)
    (m.backing / "top/run").mkdir(parents=True)
    (m.backing / "top/run/events").write_text("old")
    with open(m.path / "top/run/events") as reader:
        jobs.run(FRESH_RUN, m.path)
        refused = jobs.run(IN_MOUNT + "os.rmdir('top')", m.path, check=False)
        assert "Directory not empty" in refused.stderr
        jobs.run(IN_MOUNT + "shutil.rmtree('top'); assert os.listdir() == []", m.path)
        assert reader.read() == "old"
    jobs.cli("recover")
    assert contents(m.backing) == {}


def test_where_an_open_file_cannot_be_renamed_either_the_caller_reads_a_copy(mount, jobs):
    m = mount("smb-open")
    for name in "old", "new", "other":
        (m.backing / name).write_text(name)
    m.fail(errno.EACCES, kinds="rename", path=".fsshim-gone-*", repeat=True)
    code = """
        import os, sys
        os.chdir(sys.argv[1])
        with open("old") as old, open("other") as other:
            os.replace("new", "old")
            os.unlink("other")
            print(old.read(), other.read())
    """
    assert jobs.run(code, m.path).stdout.split() == ["old", "other"]
    assert contents(m.backing) == {"old": b"new"}


def test_a_replace_that_is_killed_between_its_two_renames_is_finished_by_recover(mount, jobs):
    m = mount("smb-open")
    for name in "old", "new":
        (m.backing / name).write_text(name)
    with open(m.path / "old"):
        arm = lambda job: m.kill(job, after=True, kinds="rename", path="old")  # noqa: E731
        assert jobs.run(IN_MOUNT + "os.replace('new', 'old')", m.path, on_start=arm, check=False).returncode == -9
        assert not (m.backing / "old").exists()
    jobs.cli("recover", m.path)
    assert contents(m.backing) == {"old": b"new"}


def test_a_denied_delete_stays_an_error(mount, jobs):
    m = mount("healthy")
    (m.backing / "file").write_text("x")
    m.fail(errno.EACCES, kinds="unlink", path="file", repeat=True)
    assert "PermissionError" in jobs.run(IN_MOUNT + "os.unlink('file')", m.path, check=False).stderr
    assert contents(m.backing) == {"file": b"x"}

"""An error or a stall that passes is not an answer: it is neither stored nor acted on."""

import errno
import json
import os

import pytest

from fsshim.filesystem import findings
from fsshim.filesystem.specimens import Unsupported, Untestable
from support.lockers import Locker
from support.remote_locks import BadMoment

ANSWERS = """
    import json, sys
    from fsshim.filesystem import probe
    print(json.dumps({name: a.works for name, a in probe.ask(sys.argv[1], sys.argv[2:]).items()}))
"""


def failure(number):
    return OSError(number, os.strerror(number))


EIO, ENOLCK, ENOSYS, NO_WRITE = failure(errno.EIO), failure(errno.ENOLCK), failure(errno.ENOSYS), Untestable()


@pytest.mark.parametrize(
    "locks_should_work, outcomes, works",
    [
        (None, [ENOSYS], False),
        (None, [EIO, EIO, None], True),
        (None, [EIO] * 3, False),
        (None, [NO_WRITE, None], True),
        (None, [EIO, NO_WRITE, NO_WRITE, NO_WRITE], None),
        (None, [Unsupported(), None], True),
        (None, [Unsupported()] * 2, False),
        (None, [failure(errno.EMFILE)] * 3, None),
        (None, [OSError(errno.EMFILE, "", "old", None, "new")], False),
        (False, [ENOSYS, ENOLCK, None], True),
        (False, [ENOLCK] * 3, False),
        (False, [EIO] * 12 + [None], True),
        (True, [ENOLCK] * 12 + [None], True),
        (True, [ENOLCK] * 13, False),
    ],
)
def test_what_a_row_of_outcomes_shows(monkeypatch, locks_should_work, outcomes, works):
    monkeypatch.setattr(findings.system, "sleep", lambda _: None)
    left = list(outcomes)

    def check(_):
        if outcome := left.pop(0):
            raise outcome

    is_lock = locks_should_work is not None
    finding = findings.find_for_locks(check, "f", locks_should_work) if is_lock else findings.find(check, "f")
    assert (finding["works"], left) == (works, [])


@pytest.mark.parametrize(
    "family, moment",
    [
        ("flock", BadMoment(errno.EIO)),
        ("lockf", BadMoment(errno.ENOLCK)),
        ("flock", BadMoment(errno.EAGAIN)),
        ("lockf", BadMoment(errno.EIO, 3)),
        ("flock", BadMoment(seconds=4)),
    ],
    ids=str,
)
def test_hosts_exclude_each_other_after_one_has_probed_at_a_bad_moment(mount, jobs, family, moment):
    there = mount("nfs4")
    here = mount("nfs4", backing=there.backing, locks=moment)
    rival = Locker(jobs, there.path / "f", family, host="b")
    for _ in "the job that probes", "a later one":
        holder = Locker(jobs, here.path / "f", family, host="a")
        holder.do("lock(file, EX)")
        assert not rival.can_lock()
        assert holder.job.finish().stderr == ""


def test_one_error_at_any_step_of_any_check_changes_no_answer(mount, jobs):
    m = mount("healthy")
    names = ["random-write", "update", "append", "read-back", "read-while-writing", "truncate", "rename", "replace"]
    names += ["rename-directory", "unlink-open", "hard-link", "symlink", "unlink", "flock", "fcntl"]

    def answers(scratch):
        done = jobs.run(ANSWERS, m.path / "f", *names, shim=False, env={"FSSHIM_SCRATCH": jobs.scratch_of(scratch)})
        return json.loads(done.stdout)

    # The checks run side by side, so each run can strike every one of them once.
    for step in range(1, 9):
        faults = [m.fail(errno.EIO, at=step, path=f".fsshim-probe-*/{name}*") for name in names]
        assert answers(step) == dict.fromkeys(names, True), [fault.fired for fault in faults]
        assert any(fault.fired for fault in faults)
        for fault in faults:
            fault.disarm()


def test_an_outage_is_forgotten(mount, jobs):
    m = mount("nolocks-37")
    locker = Locker(jobs, m.path / "f")
    locker.do("from fsshim.filesystem import probe")
    with m.fail(errno.EIO, repeat=True):
        locker.do("assert probe.missing(path, 'rename', 'update', 'unlink') == []")
    locker.do("time.sleep(1.1); assert [a.works for a in probe.ask(path, ['rename', 'unlink']).values()] == [True] * 2")

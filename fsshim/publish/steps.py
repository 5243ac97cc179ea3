"""Putting whole files in the place of others, under a record that lets anyone finish the work."""

from __future__ import annotations

import contextlib
import stat
from contextlib import closing
from typing import Any, Callable, Iterator, Sequence

from .. import locks
from ..base import report, system
from ..base.errors import ignoring, is_failed_call, to_the_end
from ..base.pathnames import basename, dirname
from ..base.progress import Progress
from ..filesystem import deleted_open, deleting, descriptors, hidden, host, mounts, probe, versions
from . import activity, records, transfer
from .records import FILE, FOLDER, LINK, Step

# Small files wait on the mount's latency, not on its bandwidth.
_THREADS = 16
_DESCRIPTORS_PER_THREAD = 4


def move(
    steps: list[Step],
    locked: list[str],
    await_writers: Callable[[], None] | None = None,
    if_half_done: Callable[[], object] | None = None,
) -> None:
    """Carry out `steps`. The caller holds the publish lock on `locked`.

    `await_writers` is for sources that jobs may write. `if_half_done` is called if a failure leaves work for recovery.
    """
    if len(steps) == 1 and steps[0].kind != FOLDER and _is_atomic(steps[0]):
        locks.confirm(locked)
        if deleting.rename_unless_open(str(steps[0].source), steps[0].target):
            return
    with recorded(steps, locked, if_half_done):
        carry_out(steps, await_writers)


@contextlib.contextmanager
def recorded(steps: list[Step], locked: list[str], if_half_done: Callable[[], object] | None = None) -> Iterator[None]:
    """If the block fails, undo it; or, if something old is already gone, leave the record for recovery."""
    with activity.noted(records.folder_for(locked, steps), host.new_token()), closing(host.HostLock()) as at_work:
        at_work.acquire(activity.lock_name(mounts.mount_of(locked[-1])), shared=True)
        record, is_written = records.plan(locked, steps), False
        try:
            records.write(record)
            is_written = True
            locks.confirm(locked)
            yield
        except BaseException as error:
            if not is_written or _undo(steps) or (not is_failed_call(error) and _complete(steps)):
                records.remove(record.path)
                raise
            if if_half_done:
                if_half_done()
            if isinstance(error, OSError) and error.errno:
                command = report.command("recover", dirname(dirname(record.path)))
                report.explained(error, f"the work is half done and nothing is lost; `{command}` finishes it")
            raise
        to_the_end(lambda: records.remove(record.path))


def carry_out(steps: list[Step], await_writers: Callable[[], None] | None = None) -> None:
    """Safe to repeat after an interruption: no source goes before its target is whole."""
    folders = [step for step in steps if step.kind == FOLDER]
    files = [step for step in steps if step.kind in (FILE, LINK)]
    # A tree's files are independent. Any other list is in the order in which it must appear.
    each = side_by_side if folders else _in_order
    levels = [[step for step in folders if step.target.count("/") == depth] for depth in _depths(folders)]
    for level in levels:
        each(_make_folder, level)
    if files and not probe.missing(files[0].target, "rename"):
        each(_rename, files)
    elif files:
        total = sum(step.new.size for step in files if step.new)
        with Progress(f"copying to {steps[0].target}", total) as progress:
            each(lambda step: _copy(step, progress), files)
            if await_writers:  # one may have opened a source just before the record was there to stop it
                await_writers()
                each(lambda step: _copy_if_changed(step, progress), files)
        each(_remove_source, files)
    for level in reversed(levels):
        each(_remove_source, level)


def is_left_to_do(step: Step) -> bool:
    source = versions.version_of(step.source) if step.source else None
    # Where nothing can be deleted, a spare that has served is emptied.
    return source is not None and not (is_spare(step.source) and step.new and source.size < step.new.size)


def _complete(steps: list[Step]) -> bool:
    """After an interruption that came too late to undo the work. Return whether that worked."""
    with ignoring():
        carry_out([step._replace(old=versions.version_of(step.target)) for step in steps if is_left_to_do(step)])
        return steps[0].kind != records.WRITE
    return False


def is_spare(path: str | None) -> bool:
    return basename(dirname(path or "")) == hidden.WORK_FOLDER


def _is_atomic(step: Step) -> bool:
    return not probe.missing(step.target, "rename", *(["replace"] if step.old else []))


def _depths(folders: list[Step]) -> list[int]:
    return sorted({step.target.count("/") for step in folders})


def _make_folder(step: Step) -> None:
    with contextlib.suppress(FileExistsError):
        found = system.stat(str(step.source))
        system.mkdir(step.target, stat.S_IMODE(found.st_mode) | stat.S_IRWXU)
        transfer.copy_metadata(found, step.target, times=False)


def _rename(step: Step) -> None:
    if probe.missing(step.target, "replace"):
        with contextlib.suppress(FileNotFoundError):
            deleting.unlink(step.target)
    if not deleting.rename_unless_open(str(step.source), step.target):
        deleted_open.set_aside(step.target, successor=str(step.source))


def _copy(step: Step, progress: Progress) -> None:
    source = str(step.source)
    found = system.lstat(source)
    # A new file, as after a rename: old readers keep the old bytes, and a link's target is not written through.
    if (step.old or step.kind == LINK) and not probe.missing(step.target, "unlink"):
        with contextlib.suppress(FileNotFoundError):
            deleting.delete(step.target) if step.kind == LINK else deleting.make_way(step.target)
    if step.kind == LINK:
        system.symlink(system.readlink(source), step.target)
        return
    transfer.send([transfer.Piece(source, 0, found.st_size)], step.target, stat.S_IMODE(found.st_mode), progress)
    transfer.copy_metadata(found, step.target, times=not is_spare(source))


def _copy_if_changed(step: Step, progress: Progress) -> None:
    if not versions.matches(str(step.source), step.new):
        _copy(step._replace(old=versions.version_of(step.target)), progress)


def _remove_source(step: Step) -> None:
    source = str(step.source)
    with contextlib.suppress(FileNotFoundError):  # a bucket's folder goes with its last object
        if step.kind == FOLDER:
            if all(map(hidden.is_hidden, system.listdir(source))):  # what arrived after the move began stays
                hidden.remove_folder(source)
        elif is_spare(source):
            hidden.discard(source)
        else:
            deleting.delete(source)


def _undo(steps: list[Step]) -> bool:
    """Remove what was added, unless a source or an old version is gone. Return whether that worked."""
    with ignoring():
        for step in steps:
            if step.source and not versions.version_of(step.source):
                return False
            if step.kind in (FILE, LINK) and step.old and not versions.matches(step.target, step.old):
                return False
        for step in reversed(steps):
            if not step.old or (step.kind == records.WRITE and not versions.matches(step.target, step.old)):
                with contextlib.suppress(FileNotFoundError):
                    system.rmdir(step.target) if step.kind == FOLDER else deleting.delete(step.target)
        return True
    return False


def _in_order(action: Callable[[Any], object], steps: Sequence[Any]) -> None:
    for step in steps:
        action(step)


def _threads_for(count: int) -> int:
    """No more than leave the job half of the descriptors that it has to spare."""
    free = system.sysconf("SC_OPEN_MAX") - len(descriptors.own()) if count > 1 else 0
    return min(_THREADS, count, free // (2 * _DESCRIPTORS_PER_THREAD))


def side_by_side(action: Callable[[Any], object], steps: Sequence[Any]) -> None:
    # Neighbours share a folder, whose changes the kernel makes one at a time. So each thread starts far from the next.
    share = len(steps) // _THREADS + 1
    waiting = iter([step for start in range(share) for step in steps[start::share]])
    errors: list[BaseException] = []
    # Held by each helper thread. They are the system's own, which gevent leaves alone.
    running: list[Any] = []

    def work(busy: Any = None) -> None:
        try:
            for step in waiting:
                if errors:
                    return
                action(step)
        except BaseException as error:
            errors.append(error)
        finally:
            if busy:
                busy.release()

    def wait() -> None:
        system.wait_until(lambda: not any(busy.locked() for busy in running), longest_pause=0.002)

    try:
        with contextlib.suppress(RuntimeError):  # at exit no thread can start, and this one does it all
            for _ in range(_threads_for(len(steps)) - 1):
                busy = system.new_lock()
                busy.acquire()
                running.append((system.start_thread(work, (busy,)), busy)[1])
        work()
        wait()
    except BaseException as error:  # nothing may be undone while a thread is still at work
        errors.insert(0, error)
        wait()
    if errors:
        raise errors[0]

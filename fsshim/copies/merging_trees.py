"""Publishing the files of a staged tree together, without overwriting what others wrote there."""

from __future__ import annotations

import contextlib
import stat

from ..base import system
from ..base.pathnames import join
from ..filesystem import mounts, scratch, versions
from ..publish import recovery, transfer, uploads
from .entries import Entry
from .ledger import Ledger
from .merging import conflict_error


def publish(entry: Entry, ledger: Ledger) -> None:
    target = str(ledger.target)
    scratch.make_folders(target)
    files = []
    for name in sorted(name for name in ledger.order if name.endswith("/")):
        with contextlib.suppress(FileExistsError):
            system.mkdir(join(target, name))
    for name in (name for name in ledger.order if not name.endswith("/")):
        local = join(entry.data, name)
        mode = stat.S_IMODE(system.stat(local).st_mode)
        files.append(uploads.Upload([transfer.whole(local)], mounts.real_path(join(target, name)), mode))
    if not files:
        return
    with recovery.publish_lock(files[-1].target):
        if not ledger.bases:
            # A later recovery must not overwrite what is saved here in the meantime.
            names = [name for name in ledger.order if not name.endswith("/")]
            ledger.note_bases({name: versions.version_of(upload.target) for name, upload in zip(names, files)})
            entry.save(ledger)
        changed = [upload.target for upload in files if _has_changed(entry, ledger, upload)]
        if changed:
            files = [upload._replace(target=recovery.aside(upload.target, "conflict")) for upload in files]
        with recovery.publish_lock(files[-1].target) if changed else contextlib.nullcontext():
            uploads.publish(files)
    if changed:
        raise conflict_error(changed[0], ", ".join(upload.target for upload in files))


def _has_changed(entry: Entry, ledger: Ledger, upload: uploads.Upload) -> bool:
    local = upload.pieces[0]
    now = versions.version_of(upload.target)
    if not now or versions.matches(upload.target, ledger.bases[local.path[len(entry.data) + 1 :]], True):
        return False
    return now.size != local.end or not versions.same_bytes(local.path, upload.target, local.end)

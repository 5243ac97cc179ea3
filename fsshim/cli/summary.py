"""Sum up the site's log: for each mount and library, the jobs cured, the jobs that failed, and unpublished files."""

from __future__ import annotations

import argparse
import collections
import json
import os
import stat
from typing import Any, Iterator, NamedTuple

from ..activation import log
from ..base import report, settings
from . import tables

FORMAT = 1
_LONGEST_LINE = 1 << 16
# A file that goes on for this long with no end of line is given up, since its size may have no limit.
_MOST_PIECES = 1000
_COLUMNS = ("cured", "would_cure", "failed", "unpublished")


class Record(NamedTuple):
    time: str
    host: str
    user: str
    job: str
    mount: str
    library: str
    fallback: str
    outcome: str
    path: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", nargs="?", help="the log's folder; by default FSSHIM_LOG_DIR")
    parser.add_argument("--json", action="store_true", help="print JSON for scripts")


def run(arguments: argparse.Namespace) -> int:
    folder = os.path.expanduser(arguments.folder or settings.current().log_dir)
    if not folder:
        raise ValueError("give the log's folder, or set FSSHIM_LOG_DIR")
    os.listdir(folder)  # a wrong folder is an error, and not an empty log
    counts = {"records": 0, "spoiled_lines": 0, "unreadable_files": 0}
    rows = _sum_up(_records_below(folder, counts))
    if arguments.json:
        print(json.dumps({"version": FORMAT, **counts, "rows": rows}, indent=2))
        return 0
    cells = [[row["mount"], row["library"], *map(row.get, _COLUMNS), ", ".join(row["fallbacks"])] for row in rows]
    tables.show(["MOUNT", "LIBRARY", "CURED", "WOULD CURE", "FAILED", "UNPUBLISHED", "FALLBACKS"], cells)
    print(", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in counts.items() if count) or "no records")
    return 0


def _sum_up(records: Iterator[tuple[int, Record]]) -> list[dict[str, Any]]:
    """A job and a file are known by the owner of their records too, so nobody can speak for another user."""
    jobs: dict[tuple[str, str], dict[str, set[object]]] = collections.defaultdict(lambda: collections.defaultdict(set))
    fallbacks: dict[tuple[str, str], set[str]] = collections.defaultdict(set)
    libraries: dict[object, set[str]] = collections.defaultdict(set)
    failed: set[object] = set()
    last_word: dict[object, tuple[Record, object]] = {}
    for owner, record in records:
        job, row = (owner, record.user, record.job), (record.mount, record.library)
        if record.outcome in (report.UNPUBLISHED, report.PUBLISHED):
            file = (owner, record.user, record.host, record.path)
            if file not in last_word or last_word[file][0].time <= record.time:
                last_word[file] = (record, job)
            continue
        if record.outcome == report.FAILED:
            failed.add(job)
        if record.mount:
            jobs[row][record.outcome].add(job)
            fallbacks[row].add(record.fallback)
            libraries[job, record.mount].add(record.library)
    for key, (record, author) in last_word.items():
        if record.outcome == report.UNPUBLISHED:
            used = libraries[author, record.mount]  # whoever finds a copy does not know which library wrote it
            jobs[record.mount, min(used) if len(used) == 1 else record.library][report.UNPUBLISHED].add(key)
    return [
        {
            "mount": row[0],
            "library": row[1],
            "cured": len(found[report.CURED] - failed),
            "would_cure": len(found[report.WOULD_CURE]),
            "failed": len((found[report.CURED] | found[report.WOULD_CURE] | found[report.FAILED]) & failed),
            "unpublished": len(found[report.UNPUBLISHED]),
            "fallbacks": sorted(filter(None, fallbacks[row])),
        }
        for row, found in sorted(jobs.items())
    ]


def _records_below(top: str, counts: dict[str, int]) -> Iterator[tuple[int, Record]]:
    """Anybody can put anything in the folder, so no link is followed and only regular files are read."""
    folders = [top]
    for folder in folders:
        try:
            entries = list(os.scandir(folder))
        except OSError:
            counts["unreadable_files"] += 1
            continue
        folders += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        for entry in entries:
            if entry.name.endswith(log.SUFFIX) and entry.is_file(follow_symlinks=False):
                try:
                    yield from _records_in(entry.path, counts)
                except OSError:
                    counts["unreadable_files"] += 1


def _records_in(path: str, counts: dict[str, int]) -> Iterator[tuple[int, Record]]:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        found, pieces = os.fstat(file.fileno()), 0
        while stat.S_ISREG(found.st_mode) and pieces < _MOST_PIECES and (line := file.readline(_LONGEST_LINE)):
            pieces = 0 if line.endswith(b"\n") else pieces + 1
            record = _parse(line)
            if not record and line.strip():
                counts["spoiled_lines"] += pieces <= 1
                record = _parse(line[line.rfind(b'{"version"') :])  # a full disk cut the one before it short
            if record:
                counts["records"] += 1
                yield found.st_uid, record


def _parse(line: bytes) -> Record | None:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    values = [fields.get(name) or "" for name in Record._fields] if isinstance(fields, dict) else []
    record = Record(*values) if {*map(type, values)} == {str} else None
    return record if record and record.outcome else None

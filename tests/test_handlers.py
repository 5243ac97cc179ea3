"""A signal handler's TimeoutError is an OSError, and can arrive anywhere. No `except` of ours may swallow it."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "fsshim"
# These run in processes of fsshim's own, where a job has no handlers.
OWN_PROCESSES = ("cli/", "native/", "filesystem/prober", "filesystem/checks", "filesystem/lock_checks")
WIDE = {"OSError", "IOError", "EnvironmentError"}


def names_in(*nodes):
    return {getattr(part, "id", getattr(part, "attr", None)) for node in nodes if node for part in ast.walk(node)}


def takes_an_error(node):
    return isinstance(node, ast.FunctionDef) and "error" in [argument.arg for argument in node.args.args]


TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
HELPERS = [node for tree in TREES.values() for node in ast.walk(tree) if takes_an_error(node)]
# The functions that tell a failed call from a handler's exception, and those of them that raise the latter.
TELLING = [node for node in HELPERS if {"is_failed_call", "errno", "__traceback__"} & names_in(node)]
RAISING = [node for node in TELLING if any(isinstance(part, ast.Raise) for part in ast.walk(node))]


def lets_it_through(handler):
    """It always raises the same error again, or does so unless it comes from a failed call."""
    raises = [node for node in ast.walk(handler) if isinstance(node, ast.Raise)]
    outcomes = [(node, getattr(node.exc, "orelse", node.exc)) for node in raises]
    again = [node for node, raised in outcomes if not raised or getattr(raised, "id", None) == handler.name]
    leaves_early = any(isinstance(node, (ast.Return, ast.Continue, ast.Break)) for node in ast.walk(handler))
    names = names_in(*handler.body)
    if names & {node.name for node in RAISING} or (handler.body[-1] in again and not leaves_early):
        return True
    return bool(again and names & {"errno", *(node.name for node in TELLING)})


def offences(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ExceptHandler) and WIDE & names_in(node.type) and not lets_it_through(node):
            yield node.lineno
        elif isinstance(node, ast.Call) and "suppress" in names_in(node.func) and WIDE & names_in(*node.args):
            yield node.lineno


@pytest.mark.parametrize(
    "handler, is_offence",
    [
        ("except OSError: pass", True),
        ("except (ValueError, OSError): return None", True),
        ("except OSError as error: raise Other(error.errno) from error", True),
        ("except OSError:\n  if fine: return\n  raise", True),
        ("finally:\n  with contextlib.suppress(OSError): pass", True),
        ("except FileNotFoundError: pass", False),
        ("except OSError:\n  clean_up()\n  raise", False),
        ("except OSError as error:\n  if not is_failed_call(error): raise", False),
        ("except OSError as error:\n  if error.errno != errno.EIO: raise", False),
    ],
)
def test_the_check_tells_them_apart(handler, is_offence):
    assert bool(list(offences(ast.parse(f"try: work()\n{handler}")))) == is_offence


def test_no_handler_in_a_job_takes_every_oserror():
    in_jobs = {path: tree for path, tree in TREES.items() if not str(path).startswith(OWN_PROCESSES)}
    found = [f"{path}:{line}" for path, tree in in_jobs.items() for line in offences(tree)]
    assert not found, f"use base.errors (attempt, ignoring, is_failed_call) at {' '.join(found)}"

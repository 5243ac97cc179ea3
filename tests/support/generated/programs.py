"""Programs: their text, and making one from a seed.

    given file('a', 'old\\n')             the store at the start
    a1 open('f1', 'a', 'ab', -1)         process 1 on host a makes a call of tests/programs/puppet.py
    a1 log('f1', 'row') during EIO       the same, at a bad moment
    all end('SIGKILL')                   the ending; scratch and whatever still runs then go with the host

A process starts at its first step, unless another has forked it.
"""

import ast
import random
import re
from typing import NamedTuple

# The store refuses every change, or holds one up; scratch is full; the process has so many descriptors left.
TROUBLES = ["EIO", "ENOSPC", "stall", "full-scratch", "0-descriptors", "1-descriptors"]


class Step(NamedTuple):
    who: str
    call: str
    arguments: tuple = ()
    trouble: str = ""

    def __str__(self):
        during = f" during {self.trouble}" if self.trouble else ""
        return f"{self.who} {self.call}({', '.join(map(repr, self.arguments))}){during}"


def parse(text):
    """The steps of a printed program. Comments and empty lines are passed over."""
    steps = []
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            match = re.fullmatch(r"(given|all|[ab]\d) (\w+)\((.*?)\)(?: during (\S+))?(?:\s+# .*)?", line)
            if not match or match[4] not in (None, *TROUBLES):
                raise ValueError(f"not a step: {line}")
            steps.append(Step(match[1], match[2], tuple(ast.literal_eval(f"[{match[3]}]")), match[4] or ""))
    if not steps or steps[-1][:2] != ("all", "end"):
        raise ValueError("a program's last step is its ending, such as: all end('exit')")
    return steps


NAMES = ["a", "a", "a", "a", "b é?#", "b é?#", "d/a"]
IN_ORDER = ["w", "wb", "xb", "a", "ab", "ab", "rb", "WRONLY|CREAT|TRUNC", "WRONLY|CREAT|APPEND"]
ANY_ORDER = ["r+b", "w+b", "a+b", "a+", "RDWR|CREAT", "RDWR|CREAT|EXCL", "RDWR|CREAT|APPEND", "WRONLY"]

# How often each call is made. Plain programs have the best chance of working on the bare mount.
PLAIN = {"open": 5, "log": 8, "write": 2, "flush": 1, "close": 3, "put": 2, "get": 2, "stat": 1, "fork": 1}
EXTRAS = [
    {"seek": 2, "read": 2, "pwrite": 1, "ftruncate": 1, "truncate": 1, "fstat": 1, "map": 1},
    {"rename": 4, "delete": 2, "truncate": 1, "list": 1, "copy": 1, "rmtree": 0.3},
    {"lock": 7, "read": 1},
    {"fork": 2, "exec": 1, "leave": 2, "child_writes": 1.5, "cat": 1},
    {"fsync": 2, "drop": 1, "fstat": 1, "list": 1},
]
ON_HANDLES = "write log pwrite map child_writes flush fsync seek read ftruncate fstat lock close drop".split()


def generate(seed):
    return _Author(random.Random(seed)).program()


class _Author:
    def __init__(self, chance):
        self.chance = chance
        self.steps = []
        self.weights = dict(PLAIN)
        for extra in chance.sample(EXTRAS, chance.choice([0, 1, 1, 1, 2, 2, 5])):
            self.weights.update(extra)
        self.modes = IN_ORDER + ANY_ORDER * chance.choice([0, 1, 2])
        self.names = chance.choice([["a"], NAMES, NAMES])
        everyone = chance.choice([["a1"], ["a1"], ["a1", "a2"], ["a1", "a2", "a3"], ["a1", "b2"], ["a1", "a2", "b3"]])
        self.handles = {who: [] for who in everyone}  # of each process that is still running
        self.count = len(everyone)
        self.has_two_hosts = any(who[0] == "b" for who in everyone)

    def program(self):
        chance = self.chance
        given = [Step("given", "file", (name, "old\n")) for name in sorted(set(self.names)) if chance.random() < 0.35]
        length = chance.randint(3, 16)
        while len(self.steps) < length:
            self._add(chance.choice(list(self.handles)), *chance.choices(list(self.weights), self.weights.values()))
        ending = chance.choice(["return", "return", "return", "_exit", "exec", "first", "SIGTERM", "SIGKILL"])
        started = [who for who in self.handles if any(step.who == who for step in self.steps)]
        if ending == "first":
            self.steps += [Step(who, "leave", ("return",)) for who in started[:1]]
        elif not ending.startswith("SIG"):
            self.steps += [Step(who, "leave", (ending,)) for who in reversed(self.handles)]
        if chance.random() < 0.25:
            index = chance.randrange(len(self.steps))
            self.steps[index] = self.steps[index]._replace(trouble=chance.choices(TROUBLES, [4, 1, 1, 3, 2, 2])[0])
        return [*given, *self.steps, Step("all", "end", (ending if ending.startswith("SIG") else "exit",))]

    def _add(self, who, call):
        chance, handles = self.chance, self.handles[who]
        if call in ON_HANDLES and not handles:
            call = "open"
        # Each text is different, so that a failure shows whose bytes went where.
        name, text, size = chance.choice(self.names), f"{who}.{len(self.steps)}\n", chance.choice([0, 0, 2, 9])
        if call == "open":
            handles.append(f"f{len(self.steps)}")
            mode = chance.choice(self.modes)
            buffering = [] if mode.isupper() else [chance.choice([-1, -1, 0 if "b" in mode else 1])]
            call, arguments = "os_open" if mode.isupper() else "open", [handles[-1], name, mode, *buffering]
        elif call in ON_HANDLES:
            arguments = [chance.choice(handles), *self._after_handle(call, text, size)]
            if call in ("close", "drop"):
                handles.remove(arguments[0])
        elif call == "fork":
            if self.count == 3:
                return
            self.count += 1
            arguments = [f"{who[0]}{self.count}"]
            self.handles[arguments[0]] = list(handles)
        elif call == "exec":
            arguments = []
            handles.clear()
        elif call == "leave":
            if len(self.handles) == 1:
                return
            # Only the end of its lease tells another host that a lock's holder has died.
            may_die = not (self.has_two_hosts and "lock" in self.weights)
            arguments = [chance.choice(["return", "_exit", "exec", *["SIGTERM", "SIGKILL"] * may_die])]
            del self.handles[who]
        else:
            arguments = self._on_names(call, name, text, size)
        self.steps.append(Step(who, call, tuple(arguments)))

    def _after_handle(self, call, text, size):
        choose = self.chance.choice
        return {
            "log": [text, *choose([[]] * 9 + [[30000]])],
            **dict.fromkeys(["write", "map", "child_writes"], [text]),
            "pwrite": [text, size],
            "seek": choose([[size, 0], [0, 2]]),
            "ftruncate": [size],
            "lock": [choose(["flock", "flock", "lockf"]), choose(["EX", "EX", "SH", "UN"])],
        }.get(call, [])

    def _on_names(self, call, name, text, size):
        choose = self.chance.choice
        other = choose([other for other in NAMES if other != name])
        return {
            "put": [name, choose("waa"), text],
            "truncate": [name, size],
            "rename": choose([[name, other]] * 4 + [[other, name]] * 2 + [["d", "e"]]),
            "copy": [name, other],
            "list": [choose("..d")],
            "rmtree": ["d"],
        }.get(call, [name])

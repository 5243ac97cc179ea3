"""Three processes make a seeded series of lock calls in the working folder. It prints what each call gave."""

import fcntl
import os
import random
import struct
import sys
from multiprocessing import Pipe, Process

GETLK, SETLK, OFD_GETLK, OFD_SETLK = 5, 6, 36, 37


def obey(pipe):
    files = [os.open("locked", os.O_RDWR) for _ in range(2)]
    for which, command, *arguments in iter(pipe.recv, None):
        try:
            if command == "reopen":
                # Its locks as a process go first: the supervisor does not see every close.
                fcntl.lockf(files[which], fcntl.LOCK_UN)
                os.close(files[which])
                files[which] = os.open("locked", os.O_RDWR)
                pipe.send("reopened")
            elif command == "flock":
                pipe.send(fcntl.flock(files[which], arguments[0] | fcntl.LOCK_NB))
            else:
                answer = fcntl.fcntl(files[which], command, struct.pack("hhqqi4x", *arguments, 0))
                pipe.send(struct.unpack_from("h", answer)[0] == fcntl.F_UNLCK)
        except OSError as error:
            pipe.send(f"errno {error.errno}")


pipes = [Pipe() for _ in range(3)]
for _, theirs in pipes:
    Process(target=obey, args=[theirs], daemon=True).start()
choose = random.Random(1).choice
for _ in range(int(sys.argv[1])):
    command = choose([SETLK] * 4 + [OFD_SETLK] * 3 + [GETLK, OFD_GETLK, "flock", "flock", "reopen"])
    kinds = [fcntl.F_RDLCK, fcntl.F_WRLCK] + [fcntl.F_UNLCK] * (command in (SETLK, OFD_SETLK))
    arguments = [choose(kinds), choose([0, 0, 0, 1, 2]), choose(range(-1, 12)), choose([-2, 0, 1, 1, 2, 3])]
    if command == "flock":
        arguments = [choose([fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN])]
    process, request = choose(range(3)), (choose(range(2)), command, *arguments)
    pipes[process][0].send(request)
    print(process, request, pipes[process][0].recv())

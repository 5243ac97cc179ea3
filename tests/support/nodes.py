"""The backing files that the kernel knows by number."""

import errno
import itertools
import os
import threading

from support.lowlevel import ROOT

SWEEP_EVERY = 2000


class Node:
    """Held by descriptor, so that it outlives a rename or an unlink through any mount."""

    def __init__(self, fd):
        self.fd = fd
        self.path = f"/proc/self/fd/{fd}"
        self.lookups = 0
        self.handles = set()

    def __del__(self):
        os.close(self.fd)


class Nodes:
    def __init__(self, backing):
        self._by_number = {ROOT: Node(os.open(backing, os.O_PATH))}
        self._by_inode = {}
        self._numbers = itertools.count(ROOT + 1)
        self._lock = threading.Lock()

    def __getitem__(self, number):
        try:
            return self._by_number[number]
        except KeyError:
            raise OSError(errno.ESTALE, "swept") from None

    def find(self, status):
        return self._by_inode.get((status.st_dev, status.st_ino))

    def remember(self, fd):
        """Take over an O_PATH descriptor, and count one lookup of its file."""
        node, status = Node(fd), os.fstat(fd)
        node.inode = (status.st_dev, status.st_ino)
        with self._lock:
            if node.inode not in self._by_inode:
                node.number = next(self._numbers)
                if node.number % SWEEP_EVERY == 0:
                    self._sweep()
                self._by_inode[node.inode] = self._by_number[node.number] = node
            node = self._by_inode[node.inode]
            node.lookups += 1
        return node, status

    def forget(self, number, lookups):
        with self._lock:
            node = self._by_number.get(number)
            if node and number != ROOT:
                node.lookups -= lookups
                if node.lookups <= 0:
                    self._drop(node)

    def _drop(self, node):
        del self._by_number[node.number], self._by_inode[node.inode]

    def _sweep(self):
        # The kernel never forgets a file deleted through another mount, and descriptors would run out.
        for node in list(self._by_inode.values()):
            if not node.handles and os.fstat(node.fd).st_nlink == 0:
                self._drop(node)

"""The work of `pinlane run --op paged`, done by NIXL between two processes on loopback.

For each line of standard input it runs ITERS iterations, and prints their mean in nanoseconds. In
between both processes sleep. The request is prepared once and posted again, NIXL's fastest way, and
both sides poll with no progress thread. Filling and checking are not timed.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import time

import numpy as np

TRANSPORTS = {"tcp": "tcp", "shm": "sm,self,tcp"}
DEADLINE = 60


class Side:
    """An agent, and its region of twice as many pages as move."""

    def __init__(self, name, pipe, shape):
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        config = nixl_agent_config(enable_prog_thread=False, enable_listen_thread=False,
                                   backends=["UCX"])
        self.agent, self.pipe, self.shape = nixl_agent(name, config), pipe, shape
        # numpy puts a large array on transparent huge pages.
        self.region = np.full((2 * shape.pages, shape.size // 8), 0xA5, dtype=np.uint64)
        address = self.region.ctypes.data
        self.agent.register_memory([(address, self.region.nbytes, 0, "")], "DRAM")
        pipe.send((self.agent.get_agent_metadata(), address))
        metadata, self.peer_address = self.hear()
        self.peer = self.agent.add_remote_agent(metadata)
        self.places = np.random.default_rng(1).permutation(2 * shape.pages)[:shape.pages]

    def hear(self):
        if not self.pipe.poll(DEADLINE):
            sys.exit("the other process has gone silent")
        return self.pipe.recv()

    def contents(self, iteration):
        """A column that says what each page is filled with."""
        return (np.arange(self.shape.pages, dtype=np.uint64) + (iteration << 32))[:, None]

    def descriptors(self, address, numbers):
        size = self.shape.size
        return self.agent.get_xfer_descs([(address + int(n) * size, size, 0) for n in numbers], "DRAM")


def spin_until(is_done):
    deadline = time.monotonic() + DEADLINE
    while not is_done():
        if time.monotonic() > deadline:
            sys.exit("a transfer has not finished")


def be_the_target(pipe, writers_end, shape):
    writers_end.close()
    side = Side("target", pipe, shape)

    def writer_is_done():
        side.agent.get_new_notifs()
        return pipe.poll()

    while True:
        try:
            iteration = pipe.recv()
        except EOFError:
            return
        pipe.send("polling")
        spin_until(side.agent.get_new_notifs)
        spin_until(writer_is_done)
        pipe.recv()
        # One page at a time would be slow in Python, and all at once would copy the region.
        expected, step = side.contents(iteration), max(1, (256 << 10) // shape.size)
        pipe.send(all((side.region[side.places[at:at + step]] == expected[at:at + step]).all()
                      for at in range(0, shape.pages, step)))


def be_the_writer(pipe, shape, output):
    side = Side("writer", pipe, shape)
    agent, iterations = side.agent, itertools.count(1)
    sources = side.descriptors(side.region.ctypes.data, range(0, 2 * shape.pages, 2))
    targets = side.descriptors(side.peer_address, side.places)
    request = agent.initialize_xfer("WRITE", sources, targets, side.peer, b"landed")

    def is_done(state):
        if state == "ERR":
            sys.exit("the transfer failed")
        return state == "DONE"

    def iterate():
        iteration = next(iterations)
        side.region[::2] = side.contents(iteration)
        pipe.send(iteration)
        side.hear()
        start = time.perf_counter_ns()
        if not is_done(agent.transfer(request)):
            spin_until(lambda: is_done(agent.check_xfer_state(request)))
        elapsed = time.perf_counter_ns() - start
        pipe.send("done")
        if not side.hear():
            sys.exit("wrong bytes arrived")
        return elapsed

    # This one makes the connection and faults in the pages.
    iterate()
    for _ in sys.stdin:
        print(sum(iterate() for _ in range(shape.iters)) / shape.iters, file=output, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transport", choices=TRANSPORTS)
    for name in ("pages", "size", "iters"):
        parser.add_argument(name, type=int)
    shape = parser.parse_args()
    if min(shape.pages, shape.size, shape.iters) < 1 or shape.size % 8:
        parser.error("the numbers must be positive, and the size a multiple of 8")
    os.environ.update(UCX_NET_DEVICES="lo", UCX_TLS=TRANSPORTS[shape.transport],
                      NIXL_LOG_LEVEL="ERROR")
    # NIXL and UCX log to standard output.
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    ours, theirs = multiprocessing.Pipe()
    target = multiprocessing.get_context("fork").Process(
        target=be_the_target, args=(theirs, ours, shape), daemon=True)
    target.start()
    theirs.close()
    be_the_writer(ours, shape, output)


if __name__ == "__main__":
    main()

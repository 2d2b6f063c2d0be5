"""Real ranks on loopback, which stay up from test to test and run the functions sent to them."""

import datetime
import functools
import multiprocessing
import os
import runpy
import sys
import time
import traceback

TIME_LIMIT = 240


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=TIME_LIMIT // 2)
    dist.init_process_group("gloo", f"file://{store}", limit, size, rank)
    functions_in = functools.cache(runpy.run_path)
    while True:
        file, name, arguments = pipe.recv()
        try:
            pipe.send((functions_in(file)[name](*arguments), None))
        except BaseException:
            pipe.send((None, traceback.format_exc()))
            os._exit(1)  # so that the others stop waiting


class Pool:
    def __init__(self, size, folders):
        self.size, self._folders, self._members = size, folders, []

    def _start(self):
        context, store = (
            multiprocessing.get_context("spawn"),
            self._folders.mktemp("ranks") / "store",
        )
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, store, theirs))
            process.start()
            theirs.close()
            self._members.append((process, ours))

    def outcomes(self, function, *arguments):
        """Each rank's result and its traceback."""
        if not self._members:
            self._start()
        for _, pipe in self._members:
            pipe.send((function.__code__.co_filename, function.__name__, arguments))
        outcomes, deadline = [], time.monotonic() + TIME_LIMIT
        for _, pipe in self._members:
            try:
                has_ended = pipe.poll(max(deadline - time.monotonic(), 0))
                outcomes.append(pipe.recv() if has_ended else (None, "it hangs"))
            except (EOFError, ConnectionError):
                outcomes.append((None, "it died"))
        if any(error for _, error in outcomes):
            self.close()
        return outcomes

    def __call__(self, function, *arguments):
        results, errors = zip(*self.outcomes(function, *arguments), strict=True)
        assert not any(errors), "\n".join(filter(None, errors))
        return results

    def close(self):
        for process, _ in self._members:
            process.kill()
            process.join()
        self._members = []

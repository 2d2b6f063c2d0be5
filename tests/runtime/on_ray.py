"""The checks that need a real Ray. test_ray.py runs each in a network that has loopback alone."""

import ipaddress
import json
import runpy
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pytest
import ray  # before local_ray is called, as users will

import blockwright as bw
from blockwright.cli import main
from blockwright.runtime import ray_data

CHECK, FILE, FOLDER = sys.argv[1], sys.argv[2], Path(sys.argv[3])
PROGRAM = bw.runtime.load(FILE)
TEXTS = [f"the {'old ' * (n % 7)}story {'of it ' * (n % 5)}" for n in range(600)]
WANTED = list(PROGRAM.map(TEXTS))


def assert_only_loopback():
    for connection in psutil.net_connections("inet"):
        host = ipaddress.ip_address(connection.laddr.ip)
        assert (getattr(host, "ipv4_mapped", None) or host).is_loopback, connection
    names, counts = Path("/proc/net/snmp").read_text().splitlines()[:2]
    assert dict(zip(names.split(), counts.split(), strict=True))["OutNoRoutes"] == "0"


def workers():
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * ("MapWorker" in " ".join(process.cmdline()))
    return found


def dataset():
    with bw.runtime.local_ray(cpus=3):
        ray.data.DataContext.get_current().enable_progress_bars = False
        sent = ray.remote(lambda program: program(TEXTS[3])["logits"][0]).remote(PROGRAM)
        np.testing.assert_allclose(ray.get(sent), WANTED[3]["logits"], atol=1e-5)

        rows = [
            {"id": n, "text": TEXTS[n % 600], "label": 2**60 + n if n % 9 else None}
            for n in range(6000)
        ]
        data = ray.data.from_items(rows, override_num_blocks=60)
        scored = bw.runtime.map_dataset(PROGRAM, data, columns=["text"], batch_size=8, workers=2)
        seen = []
        for row in scored.iter_rows():
            if not seen:
                assert_only_loopback()
                max(workers(), key=lambda process: process.cpu_times().user).kill()
            wanted = WANTED[row["id"] % 600]
            np.testing.assert_allclose(row["logits"], wanted["logits"], atol=1e-4)
            assert (row["label"], row["predicted_label"]) == (
                rows[row["id"]]["label"],
                PROGRAM.answer(wanted)["label"],
            )
            seen.append(row["id"])
        assert sorted(seen) == list(range(6000))
        assert sum(actor["NumRestarts"] for actor in ray._private.state.actors().values()) == 1

        text = 'inputs ["x"]\noutputs ["y"]\nmain(%x: float32[2, 2])\n%y = add(%x, %x)\nreturn %y'
        lists = ray.data.from_arrow(pyarrow.table({"x": [[[1.0, 2.0], [3.0, 4.0]]]}))
        (row,) = bw.runtime.map_dataset(bw.runtime.assemble(text), lists).take_all()
        assert row["y"].tolist() == [[2, 4], [6, 8]]

        assert PROGRAM.truncated_texts == 0
        assert len(list(ray_data.map_items(PROGRAM, ["the " * 999, "the film"], 8, 1))) == 2
        assert PROGRAM.truncated_texts == 1

        for options, words in (
            ({"columns": ["review"]}, "no column 'review'"),
            ({"columns": ["text"], "threads": 4}, "largest node has 3"),
            ({"columns": ["text"], "workers": 4}, "room for 3"),
        ):
            with pytest.raises(ValueError, match=words):
                bw.runtime.map_dataset(PROGRAM, data, **options)
    assert not ray.is_initialized()


def files():
    """Reading needs a CPU too. If the workers took them all, this would never end."""

    class ThreadCounter(ray_data._RowScorer):
        def __call__(self, table):
            threads = [self.program.threads] * len(table)
            return super().__call__(table).append_column("threads", pyarrow.array(threads))

    ray_data._RowScorer = ThreadCounter
    (FOLDER / "in.csv").write_text("\n".join(["id,text", *map("{},{}".format, range(50), TEXTS)]))
    with bw.runtime.local_ray(cpus=2):
        ray.data.DataContext.get_current().enable_progress_bars = False
        data = ray.data.read_csv(str(FOLDER / "in.csv"))
        for options in ({"workers": 2}, {"threads": 2}):
            rows = bw.runtime.map_dataset(PROGRAM, data, columns=["text"], **options).take_all()
            assert sorted(row["id"] for row in rows) == list(range(50))
            for row in rows:
                np.testing.assert_allclose(row["logits"], WANTED[row["id"]]["logits"], atol=1e-4)
                assert row["threads"] == options.get("threads", 1)


def command():
    lines = [json.dumps({"text": text}) for text in TEXTS]
    (FOLDER / "in.jsonl").write_text("\n".join([*lines, '{"input_ids": [5]}', *lines]))
    sys.argv[1:] = "run", FILE, "--ray", str(FOLDER / "in.jsonl"), "-o", str(FOLDER / "out.jsonl")
    with pytest.raises(SystemExit, match="2"):
        main()
    found = [json.loads(line) for line in (FOLDER / "out.jsonl").read_text().splitlines()]
    np.testing.assert_allclose(
        [row["logits"] for row in found], [row["logits"] for row in WANTED], atol=1e-4
    )
    assert_only_loopback()


def serving():
    sys.path.append(str(Path(__file__).parents[1]))
    from servers import Client

    def ask(body):
        return Client(8000).ask("/predict", body)

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/serve.py"))
    with bw.runtime.local_ray(cpus=1), ThreadPoolExecutor(16) as clients:
        example["start"](FILE, 8000, 1, 1)
        bodies = [b"{", {"inputs": 1}, *({"inputs": text} for text in TEXTS[:40])]
        replies = list(clients.map(ask, bodies))
        assert_only_loopback()
    assert [status for status, _ in replies] == [422, 422, *[200] * 40]
    for (_, ranked), outputs in zip(replies[2:], WANTED, strict=False):
        assert ranked[0] == pytest.approx(PROGRAM.answer(outputs), abs=1e-4)


def serve_command():
    sys.path.append(str(Path(__file__).parents[1]))
    from servers import Client

    command = [sys.executable, "-m", "blockwright", "serve", FILE, "--ray", "local"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if line.startswith("Ready at"))
            ranked = Client(8000).ask("/predict", {"inputs": TEXTS[0]})[1]
            assert_only_loopback()
        finally:
            process.terminate()
        process.communicate(timeout=120)
    assert process.returncode == 0
    assert ranked[0] == pytest.approx(PROGRAM.answer(WANTED[0]), abs=1e-4)


assert [name for _, name in socket.if_nameindex()] == ["lo"]
globals()[CHECK]()

import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import synthetic_logs as synthetic

from blockwright.bench import result_files
from blockwright.bench.report import plots
from blockwright.bench.results import MachineResults, Problem, Result

NASTY = '<script>alert("$x^$")</script>"><img src=x>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def full_results(slowdown, name="a"):
    sizes = [2**power for power in range(12, 28, 3)]
    layers = [
        Result(f"linear/{d}", "FLOP/s", [d * slowdown], 1e10, facts=facts)
        for d in (0.1, 0.5, 1)
        for facts in [{"series": name, "density": d, "over_dense": 0.7 / d, "bytes": 1e9}]
    ]
    return MachineResults(name, machine={"cpu": {"cache_bytes": {name: 2**15}}}).add(
        [
            Result("compute/float32", "FLOP/s", [2e11]),
            *(Result("memory/triad", "B/s", [1e13 / s**0.3], size=s, variant=name) for s in sizes),
            *(Result("latency/chase", "s", [1e-11 * s**0.5], size=s) for s in sizes),
            *layers,
            Result("sustained/float32", "FLOP/s", [1, 2], 1e11, facts={"at": [1, 2]}),
            Problem(name, "failed", name),
            name,
        ]
    )


def test_the_page_has_every_part_needs_nothing_else_and_keeps_names_as_text(command, tmp_path):
    for name, slowdown in (("a.json", 1), ("b.json", 1.5)):
        result_files.write(full_results(slowdown, NASTY), tmp_path / name)
    (tmp_path / "c.log").write_text(synthetic.nccl())
    inputs = (tmp_path / name for name in ("a.json", "b.json", "c.log"))
    assert command("report", *inputs, "-o", tmp_path / "a.html", "--plots", tmp_path / "p")[0] == 0
    page = Page(tmp_path / "a.html")
    assert sorted(file.stem for file in (tmp_path / "p").iterdir()) == [
        "collectives", "compared-1-bandwidth", "compared-2-latency", "memory", "roofline-cpu",
        "speed-up-cpu", "staircase", "sustained",
    ]  # fmt: skip
    images = [
        attributes["src"]
        for tag, attributes in page.tags
        if "src" in attributes or "href" in attributes
    ]
    assert len(images) == 8
    for image in images:
        svg = base64.b64decode(image.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert not [node for node in ElementTree.fromstring(svg).iter() if "script" in node.tag]
    assert "script" not in dict(page.tags)
    assert sum(attributes.get("class") == "tile slower" for _, attributes in page.tags) == 1 + 3
    assert all(text in page.text for text in (NASTY, "+50%"))
    assert "All-reduce on 4 GPUs" in page.text
    assert "GPU memory" not in page.text  # a CPU's triad is other work


def test_odd_facts_and_a_lone_log_still_give_a_page(command, tmp_path):
    facts = dict.fromkeys(("bytes", "density", "over_dense", "at", "gain", "clock"), "x")
    odd = MachineResults(machine={"cpu": 3, "gpus": [1], "load": "x"}).add(
        [Result("a", "s", [1], facts=facts)]
    )
    result_files.write(odd, tmp_path / "a.json")
    (tmp_path / "b.log").write_text(synthetic.rocshmem(0))
    for name in ("a.json", "b.log"):
        assert command("report", tmp_path / name, "-o", tmp_path / "a.html", "--binary")[0] == 0
        assert not re.search(r"\d [GT]B/s(?! from)", Page(tmp_path / "a.html").text)
    assert command("report", tmp_path / "a.json", "-o", tmp_path / "a.json")[0] == 2


def test_the_break_even_point_is_where_the_times_meet():
    assert plots.break_even([(0, 0.7), (0.5, 1.4), (0.9, 7)]) == pytest.approx(0.3)
    assert plots.break_even([(0, 1.1), (0.5, 2)]) is None


def test_each_host_has_its_own_figures(command, tmp_path):
    for host, rate in (("fast", 9e9), ("../slow", 2e9), ("", 5e9)):
        triads = [Result("memory/triad", "B/s", [rate], size=size) for size in (1024, 2048)]
        own = Result(f"only/{rate:.0f}", "s", [1])
        result_files.write(MachineResults(host).add([*triads, own]), tmp_path / f"{rate:.0f}.json")
    files = sorted(tmp_path.glob("*.json"))
    assert command("report", *files, "-o", tmp_path / "a.html", "--plots", tmp_path / "p")[0] == 0
    sections = re.findall(r"(?s)<article>.*?</article>", (tmp_path / "a.html").read_text())
    assert [
        (re.search(r'"host">(.*?)<', text)[1], *sorted(set(re.findall(r"\d GB/s|\d0{9}<", text))))
        for text in sections
    ] == [
        ("../slow", "2 GB/s", "2000000000<"),
        ("Logs that name no host", "5 GB/s", "5000000000<"),
        ("fast", "9 GB/s", "9000000000<"),
    ]
    assert sorted(file.stem for file in (tmp_path / "p").iterdir()) == [
        "memory-1-slow", "memory-2", "memory-3-fast",
    ]  # fmt: skip
    assert (
        "9000000000.json of fast against 2000000000.json of ../slow"
        in Page(tmp_path / "a.html").text
    )

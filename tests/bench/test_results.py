"""The harness, and results in their files."""

import csv
import json
from itertools import cycle

import pytest

from blockwright import FormatError
from blockwright.bench import result_files, sampling
from blockwright.bench.results import MachineResults, Problem, Result

# As the first release wrote it. It must always open.
VERSION_1 = """{"format": "blockwright-results", "format_version": 1, "host": "box",
"tool": "blockwright", "started": "2026-12-25T10:00:00+00:00", "machine": {"load": [0.5]},
"notes": ["A note."],
"results": [{"name": "memory/triad", "unit": "B/s", "samples": [2, 4, 8], "work": 8e9,
"device": "cpu", "variant": "2 threads", "size": 1024, "size_unit": "B", "better": "higher",
"processes": [1, 2], "reference": [1, 1, 1], "wrong": 0, "facts": {"bytes": 3}, "value": 2e9}],
"problems": [{"name": "disk", "kind": "skipped", "reason": "a", "remedy": "b", "device": "disk"}]}
"""


def scripted(*times):
    """A contender for a timer that just asks it how long it took."""
    return cycle(times).__next__


def ask(run, seconds):
    return run()


def test_sampling_stops_once_it_settles_or_the_time_has_doubled():
    steady = sampling.measure({"a": scripted(1.0, 1.001)}, rounds=4, timer=ask)
    unsteady = sampling.measure({"a": scripted(1.0), "b": scripted(1.0, 2.0)}, rounds=4, timer=ask)
    assert [len(median.samples) for median in (*steady.values(), *unsteady.values())] == [4, 8, 8]
    assert not sampling.as_result("a", steady["a"]).is_noisy
    assert sampling.as_result("b", unsteady["b"]).is_noisy


def test_the_reference_is_timed_beside_each_sample():
    times = sampling.measure(
        {"a": scripted(3.0)}, rounds=3, timer=ask, reference=scripted(0, 1, 2, 3)
    )
    assert (times["a"], times["a"].reference) == (3.0, [1, 2, 3])


def test_version_1_opens_whole_and_round_trips(tmp_path):
    (tmp_path / "old.json").write_text(VERSION_1)
    stored = result_files.read(tmp_path / "old.json")
    (result,) = stored.results
    assert (result.value, result.seconds, result.processes, result.facts) == (
        2e9,
        4,
        [1, 2],
        {"bytes": 3},
    )
    assert (stored.host, stored.notes, stored.problems) == (
        "box",
        ["A note."],
        [Problem("disk", "skipped", "a", "b", "disk")],
    )
    result_files.write(stored, tmp_path / "old.json")
    assert result_files.read(tmp_path / "old.json") == stored


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "upgrade Blockwright"),
        ("[2, 4, 8]", "[2, 0, 8]", "results.0.: its 'samples'"),
        ("[2, 4, 8]", "[2, NaN, 8]", "its 'samples'"),
        ("[1, 2]", "[1, 3]", "its 'processes'"),
        ("1024", '"1k"', "its 'size'"),
        ('"skipped"', '"odd"', "problems.0."),
        ('"notes"', '"nodes"', "'notes' must be a list"),
        ('"disk"}]}', "", "line 8"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, old, new, message):
    (tmp_path / "a.json").write_text(VERSION_1.replace(old, new))
    with pytest.raises(FormatError, match=message):
        result_files.read(tmp_path / "a.json")


def test_repeats_keep_their_processes_apart():
    repeats = [Result("a", "B/s", [1, 2], work=4), Result("a", "B/s", [6], work=8, wrong=1)]
    (result,) = MachineResults().add(repeats).results
    assert (result.samples, result.processes, result.wrong) == ([1, 2, 3], [2, 1], 1)


def test_names_stay_text_and_units_follow_the_flag(tmp_path):
    name = "=cmd|x/<b>[a](http://b)\n\x1b[2J"
    machine_results = MachineResults("@host").add(
        [Result(name, "B/s", [2**31]), Problem("+a", "failed", "-b")]
    )
    for file in ("a.csv", "a.md", "a.json"):
        result_files.write(machine_results, tmp_path / file, binary=True)
    first, second = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert (first["host"], first["name"][:5], first["value"]) == ("'@host", "'=cmd", str(2**31))
    assert (second["name"], second["reason"], second["value"]) == ("'+a", "'-b", "")
    markdown = (tmp_path / "a.md").read_text()
    assert r"| \<b\>\[a\](http\://b)  \[2J | cpu | 2 GiB/s |" in markdown
    assert json.loads((tmp_path / "a.json").read_text())["results"][0]["name"] == name

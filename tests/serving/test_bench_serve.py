import json

import pytest
from servers import serving

from blockwright.bench.job import BenchmarkJob
from blockwright.bench.results import MachineResults
from blockwright.bench.serving import throughput

BRIEFLY = "--time", "0.3s", "--rounds", "1", "--json"


def figures(out):
    return {(one["name"], one["variant"]): one for one in json.loads(out)["results"]}


def test_a_file_is_served_and_compared_with_direct_calls(command, embedder_file, tmp_path):
    (data := tmp_path / "texts.txt").write_text("a fine film\nthe story of a house\n")
    status, out, err = command("bench", "serve", embedder_file, "--data", data, *BRIEFLY)
    assert status == 0, err
    assert figures(out).keys() >= {
        ("serve/start to ready", ""),
        ("serve/embeddings/added latency", ""),
        ("serve/embeddings/rate", "32 clients"),
        ("serve/embeddings/per CPU second", "map, with no server"),
    }


def test_an_address_is_loaded_with_chats(command, generator_file):
    with serving(generator_file("LlamaForCausalLM"), api_key="k") as server:
        arguments = "bench", "serve", f"{server.url}/v1", "--new-tokens", 4, *BRIEFLY
        status, out, err = command(*arguments, "--api-key", "k")
        assert status == 0, err
        assert figures(out)["serve/chat/rate", "8 clients"]["unit"] == "tokens/s"
        assert ("serve/chat/p99 first token", "1 client") in figures(out)
        status, _, err = command(*arguments)
        assert (status, "401" in err) == (2, True)


@pytest.mark.parametrize("is_file", [pytest.param(True, marks=pytest.mark.slow), False])
def test_throughput_keeps_output_and_total_tokens_apart(generator_file, is_file):
    file = generator_file("LlamaForCausalLM")
    with serving(file) as server:
        settings = {"generator": str(file) if is_file else server.url, "served_model": ""}
        settings |= {"lengths": [(30, 10), (300, 200), (999, 1)], "clients": 2, "requests": 3}
        messages = throughput.run(BenchmarkJob("throughput", "", settings))
        found = MachineResults().add(filter(None, messages))
    figures = {
        one.name.removeprefix("throughput/float32/30 in, 10 out/"): one for one in found.results
    }
    assert list(figures) == ["output tokens", "total tokens", "first token", "between tokens"]
    assert [figures[f"{kind} tokens"].work for kind in ("output", "total")] == [30, 120]
    assert ["100 of 200" in problem.reason for problem in found.problems] == [True, False]

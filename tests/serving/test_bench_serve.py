import json

from servers import serving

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

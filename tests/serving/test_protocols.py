"""Real clients over loopback, against the libraries that the models came from."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers
from generating_models import export_folder, generate_with_source, load_source, save_whisper
from huggingface_hub import InferenceClient
from image_models import save_image_model, save_pictures
from saved_models import LARGE, modules, save_embedder
from sentence_transformers import CrossEncoder, SentenceTransformer
from servers import serving

import blockwright as bw

TEXTS = ["the story of a film", "water", "a small house by the old river", "it is the end"]
LONG = "the story " * 30
CHAT = [
    {"role": "system", "content": "Be brief. " * 12},
    {"role": "user", "content": "Tell a story."},
]


@pytest.fixture(scope="module")
def files(embedder_file, generator_file, tiny_model, tmp_path_factory):
    tags = dict(enumerate(["O", "B-PER", "I-PER"]))
    ids = {"entailment": 0, "neutral": 1, "contradiction": 2}
    verdicts = {"id2label": dict(enumerate(ids)), "label2id": ids}
    folders = {
        "classifier": tiny_model("BertForSequenceClassification", **verdicts, **LARGE),
        "reranker": tiny_model("BertForSequenceClassification", num_labels=1, **LARGE),
        "entities": tiny_model("BertForTokenClassification", id2label=tags, **LARGE),
        "reader": tiny_model("BertForQuestionAnswering", **LARGE),
        "pictures": save_image_model(tmp_path_factory.mktemp("v"), "ViTForImageClassification"),
        "whisper": save_whisper(tmp_path_factory.mktemp("whisper")),
    }
    exported = {name: export_folder(folder) for name, folder in folders.items()}
    return exported | {"embedder": embedder_file, "chat": generator_file("LlamaForCausalLM")}


@pytest.fixture(scope="module")
def server(files):
    with serving(files) as client:
        yield client


@pytest.fixture(scope="module")
def sentence_model(files):
    return SentenceTransformer(str(files["embedder"].parent), device="cpu")


def hub_client(server, path):
    return InferenceClient(server.url + path, provider="hf-inference", token="none")


def assert_near(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-5)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 8}])
def test_openai_embeddings(server, sentence_model, options):
    reply = server.openai().embeddings.create(model="embedder", input=TEXTS, user="u", **options)
    length = options.get("dimensions")
    wanted = sentence_model.encode(TEXTS, normalize_embeddings=True, truncate_dim=length)
    assert_near([one.embedding for one in reply.data], wanted)
    ids = sentence_model.tokenizer(TEXTS)["input_ids"]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    for given, rows in ((ids, wanted), (ids[0], wanted[:1]), (TEXTS[0], wanted[:1])):
        reply = server.openai().embeddings.create(model="embedder", input=given, **options)
        assert_near([one.embedding for one in reply.data], rows)


def test_models_are_listed_and_an_unknown_one_is_refused(server, files):
    client = server.openai()
    assert [model.id for model in client.models.list()] == list(files)
    assert client.models.retrieve("chat").id == "chat"
    with pytest.raises(openai.NotFoundError, match="server has classifier") as raised:
        client.embeddings.create(model="text-embedding-3-small", input="a")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError, match="needs an embedding model"):
        client.embeddings.create(model="chat", input="a")
    assert set(server.ask("/openapi.json")[1]["paths"]) >= {"/embed", "/v1/audio/transcriptions"}


def test_tei_embeddings(server, sentence_model):
    embed = hub_client(server, "/embed").feature_extraction
    assert_near(embed(TEXTS), sentence_model.encode(TEXTS, normalize_embeddings=True))
    wanted = sentence_model.encode([LONG], prompt_name="query")
    assert_near(embed(LONG, normalize=False, truncate=True, prompt_name="query"), wanted)
    ending = embed("water " * 30 + TEXTS[0], truncate=True, truncation_direction="left")
    assert_near(ending, embed("water " * 17 + TEXTS[0]))
    status, body = server.ask("/embed", {"inputs": ["a", LONG]})
    assert (status, body["error_type"], "item 2 has more" in body["error"]) == (
        413,
        "Validation",
        1,
    )
    info = hub_client(server, "/models/embedder").get_endpoint_info()
    assert (info["max_input_length"], [*info["model_type"]]) == (24, ["embedding"])


def test_tei_reranking(server, files):
    source = CrossEncoder(str(files["reranker"].parent), device="cpu")
    for is_raw, activation in ((False, torch.nn.Sigmoid()), (True, torch.nn.Identity())):
        wanted = source.rank("a film", TEXTS, activation_fn=activation, return_documents=True)
        body = {"query": "a film", "texts": TEXTS, "raw_scores": is_raw, "return_text": True}
        found = server.ask("/rerank", body)[1]
        assert [(x["index"], x["text"]) for x in found] == [
            (x["corpus_id"], x["text"]) for x in wanted
        ]
        assert_near([x["score"] for x in found], [x["score"] for x in wanted])


def assert_same_ranking(found, wanted):
    assert [one["label"] for one in found] == [one["label"] for one in wanted]
    assert_near([one["score"] for one in found], [one["score"] for one in wanted])


def test_classifying(server, files):
    source = transformers.pipeline("text-classification", str(files["classifier"].parent))
    single = source(TEXTS[0], top_k=None)
    pair = source({"text": TEXTS[0], "text_pair": TEXTS[1]}, top_k=None)
    route = "/models/classifier/predict"
    assert_same_ranking(server.ask(route, {"inputs": TEXTS[0]})[1], single)
    assert_same_ranking(server.ask(route, {"inputs": TEXTS[:2]})[1], pair)
    assert_same_ranking(server.ask(route, {"inputs": [TEXTS[:1], TEXTS[:2]]})[1][1], pair)
    assert "name one of classifier, reranker" in server.ask("/predict", {"inputs": "a"})[1]["error"]
    client = hub_client(server, "/models/classifier")
    assert_same_ranking(client.text_classification(TEXTS[0]), single)
    source = transformers.pipeline("zero-shot-classification", str(files["classifier"].parent))
    wanted = source(TEXTS[0], ["film", "water"])
    found = client.zero_shot_classification(TEXTS[0], ["film", "water"])
    assert [one.label for one in found] == wanted["labels"]
    assert_near([one.score for one in found], wanted["scores"])


def test_entities_and_answers(server, files):
    source = transformers.pipeline(
        "ner", str(files["entities"].parent), aggregation_strategy="first"
    )
    client = hub_client(server, "/models/entities")
    found = client.token_classification(TEXTS[2], aggregation_strategy="first")
    assert [(x.start, x.end) for x in found] == [(x["start"], x["end"]) for x in source(TEXTS[2])]
    assert found
    answer = hub_client(server, "/models/reader").question_answering("what is it", LONG)
    wanted = bw.pipeline(files["reader"])("what is it", LONG)
    assert (answer.start, answer.end) == (wanted["start"], wanted["end"])


def test_pictures_come_as_bytes_and_never_by_name(server, files, tmp_path):
    (path,), client = save_pictures(tmp_path, 1), hub_client(server, "/models/pictures")
    wanted = bw.pipeline(files["pictures"])(path)
    assert_same_ranking(client.image_classification(path), wanted)
    assert_same_ranking(client.image_classification(path, top_k=2), wanted[:2])
    for model in ("pictures", "whisper"):
        for name in (str(path), [str(path)], f"{server.url}/health", {"path": str(path)}):
            status, body = server.ask(f"/models/{model}", {"inputs": name})
            assert status == 422
            assert "is never opened" in body["error"] or "send one recording" in body["error"]
    damaged = {"inputs": base64.b64encode(b"no picture").decode()}
    assert "cannot read the picture" in server.ask("/models/pictures", damaged)[1]["error"]


def test_tensors(server, files):
    program, ids = bw.runtime.load(files["classifier"]), np.array([[2, 9, 8, 3]])
    given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    inputs = {name: array.tolist() for name, array in given.items()}
    found = server.ask("/models/classifier", {"inputs": inputs})[1]["outputs"]
    assert_near(found["logits"], program(**given)["logits"])
    status, body = server.ask("/models/classifier", {"inputs": {"input_ids": [[1]]}})
    assert (status, "attention_mask is missing" in body["error"]) == (422, True)


@pytest.fixture(scope="module")
def wanted_chat(files):
    tokenizer, model = load_source(files["chat"])
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    new = generate_with_source(model, ids, max_new_tokens=20)
    return ids, new, tokenizer.decode(new, skip_special_tokens=True)


def test_chat(server, wanted_chat):
    (ids, new, text), create = wanted_chat, server.openai().chat.completions.create
    options = {"model": "chat", "messages": CHAT, "temperature": 0, "max_completion_tokens": 20}
    reply = create(**options, frequency_penalty=0.0, logprobs=False, user="u")
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", text)
    assert choice.finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), len(new))
    *chunks, last = create(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.choices, last.usage.total_tokens) == ([], len(ids) + len(new))
    assert last.usage.prompt_tokens_details.cached_tokens > 0
    (stopped,) = create(**options, stop=[stop := text[8:11]]).choices
    assert (stopped.message.content, stopped.finish_reason) == (text.split(stop)[0], "stop")
    chunks = hub_client(server, "").chat_completion(CHAT, max_tokens=20, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text


def test_completions_sample_by_their_seed_whoever_else_is_there(server, wanted_chat):
    (ids, _, text), create = wanted_chat, server.openai().completions.create
    reply = create(model="chat", prompt=[ids, ids[:5]], temperature=0, max_tokens=20)
    assert reply.choices[0].text.endswith(text[4:])
    assert reply.usage.prompt_tokens == len(ids) + 5

    def sample(seed):
        return [one.text for one in create(model="chat", prompt="Once", n=2, seed=seed).choices]

    with ThreadPoolExecutor(6) as clients:
        together = list(clients.map(sample, range(-3, 3)))
    assert together == list(map(sample, range(-3, 3)))
    assert together[0][0] != together[0][1]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"temperature": 3}, "temperature"),
        ({"n": 65}, "n"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            "messages.0.content.0.type",
        ),
    ],
)
def test_what_would_change_a_chat_is_refused(server, options, field):
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai().chat.completions.create(**{"model": "chat", "messages": CHAT} | options)
    assert raised.value.param == field


def test_a_prompt_past_the_context_is_refused_before_its_stream_begins(server):
    with pytest.raises(openai.BadRequestError) as raised:
        server.openai().completions.create(model="chat", prompt="story " * 900, stream=True)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="logprobs"):
        server.openai().completions.create(model="chat", prompt="a", logprobs=0)


def test_transcriptions(server, files):
    samples = np.random.default_rng(0).normal(0, 0.1, 24_000)
    soundfile.write(file := io.BytesIO(), samples, 16_000, format="WAV")
    data, source = file.getvalue(), bw.pipeline(files["whisper"])
    create = server.openai().audio.transcriptions.create
    options = {"model": "whisper", "file": ("a.wav", data), "language": "de"}
    text = source(data, language="de")["text"].strip()
    assert create(**options).text == text
    assert create(**options, response_format="text", temperature=0) == text + "\n"
    timed = create(**options, response_format="verbose_json", timestamp_granularities=["segment"])
    chunks = source(data, language="de", return_timestamps=True)["chunks"]
    assert [(one.start, one.end) for one in timed.segments] == [x["timestamp"] for x in chunks]
    assert (timed.duration, timed.language) == (1.5, "de")
    assert create(**options, response_format="vtt").startswith("WEBVTT")
    english = server.openai().audio.translations.create(model="whisper", file=("a.wav", data))
    assert english.text == source(data, task="translate")["text"].strip()
    found = hub_client(server, "/models/whisper").automatic_speech_recognition(data)
    assert found.text == source(data)["text"]
    for other in ({"prompt": "a"}, {"timestamp_granularities": ["word"]}, {"file": b"noise"}):
        with pytest.raises(openai.BadRequestError):
            create(**options | other)


def test_the_bare_address_does_the_models_own_task(embedder_file):
    with serving(embedder_file) as server:
        found = InferenceClient(server.url).feature_extraction(TEXTS[0], normalize=True)
        np.testing.assert_allclose(found, server.ask("/embed", {"inputs": TEXTS[0]})[1], atol=1e-6)


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("whisper", {"parameters": {"return_language": 10**9}}, "return_language"),
        ("classifier", {"parameters": {"candidate_labels": "a", "multi_label": "no"}}, "boolean"),
        ("classifier", {"parameters": {"candidate_labels": "a", "top_k": 1}}, "top_k does not go"),
        ("classifier", {"parameters": {"candidate_labels": "a," * 3000}}, "3,001 items"),
        ("classifier", {"parameters": {"hypothesis_template": "{}" * 9999}}, "16,384 bytes"),
        ("embedder/embed", {"inputs": [2, 9], "prompt_name": "query"}, "prompt_name is for texts"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_would_be_misread_or_too_large_is_refused(server, route, fields, words):
    status, answer = server.ask(f"/models/{route}", {"inputs": "AAAA"} | fields)
    assert (status in (413, 422), words in answer["error"]) == (True, True), answer


def test_a_chat_with_no_length_gets_what_its_prompt_leaves_of_the_cache(files):
    with serving({"chat": files["chat"]}, cache_tokens=128, api_key="k") as small:
        chat = bw.pipeline(files["chat"])
        prompts = ([{"role": "user", "content": "story " * count}] for count in range(30, 128))
        messages = next(
            x for x in prompts if chat.generate(x, max_new_tokens=1).prompt_tokens > 110
        )
        answer = small.openai("k").chat.completions.create(
            model="chat", messages=messages, extra_body={"repetition_penalty": 1e-38}
        )
        assert 110 < answer.usage.prompt_tokens < answer.usage.total_tokens <= 128
        assert small.ask("/openapi.json")[1]["security"] == [{"key": []}]


def test_fields_that_would_have_no_effect_are_refused(server, tiny_model):
    body = {"model": "chat", "prompt": "a", "min_tokens": 9, "stop": " "}
    assert server.ask("/v1/completions", body)[1]["error"]["param"] == "min_tokens"
    assert server.ask("/embed", {"inputs": {"a": 1}})[1]["error"].startswith("inputs: ")
    folder = save_embedder(tiny_model("BertModel"), modules.Normalize())
    with serving(export_folder(folder)) as scaling:
        assert "length 1" in scaling.ask("/embed", {"inputs": "a", "normalize": False})[1]["error"]

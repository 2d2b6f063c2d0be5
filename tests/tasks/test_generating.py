"""Generating from raw text, beside transformers."""

import io
import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from answers import parse_lines
from generating_models import (
    CONTEXT,
    FAMILIES,
    TEXTS,
    export_folder,
    generate_with_source,
    load_source,
    save_generator,
)
from scipy import stats

import blockwright as bw
from blockwright.jit import kernel
from blockwright.runtime.generating.choosing import Sampler
from blockwright.runtime.generating.stepper import Stepper
from blockwright.tasks.text_stream import TextStream

LLAMA, T5 = "LlamaForCausalLM", "T5ForConditionalGeneration"
LONG = " ".join(TEXTS)[:260]
MESSAGES = [{"role": "system", "content": "Be brief. "}, {"role": "user", "content": "Grüße <b>"}]
NEVER_ENDS = {"max_new_tokens": 20, "min_new_tokens": 20}


@pytest.fixture(scope="module")
def file(generator_file):
    return generator_file(LLAMA)


@pytest.fixture(scope="module")
def program(file):
    return bw.runtime.load(file)


@pytest.fixture
def generator(program):
    return bw.pipeline(program)


@pytest.fixture(scope="module")
def source(file):
    return load_source(file)


def draw_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 320, count).tolist()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in (LLAMA, T5) else pytest.mark.slow)
        for name in FAMILIES
    ],
)
def test_greedy_and_beam_search_give_the_tokens_of_transformers(generator_file, name):
    file = generator_file(name)
    ours, (tokenizer, model) = bw.pipeline(file), load_source(file)
    for text, options in (LONG, {}), ("A", {"min_new_tokens": 30}), (TEXTS[0], {"num_beams": 3}):
        ids = tokenizer(text).input_ids
        wanted = generate_with_source(model, ids, max_new_tokens=30, **options)
        found = ours.generate(text, max_new_tokens=30, **options)
        assert (found.token_ids, found.prompt_tokens) == (wanted, len(ids))
        assert found.finish_reason == ("stop" if wanted[-1] == 2 else "length")
        assert len(set(wanted)) > 2
    assert ours.tokens_in_use == 0


@pytest.mark.slow
def test_the_generation_config_is_followed(tmp_path):
    settings = {"num_beams": 4, "no_repeat_ngram_size": 2, "length_penalty": 2.0, "min_length": 9}
    settings |= {"forced_bos_token_id": 1, "forced_eos_token_id": 2, "early_stopping": True}
    file = export_folder(save_generator(tmp_path, "BartForConditionalGeneration", settings))
    tokenizer, model = load_source(file)
    for text in TEXTS[:3]:
        wanted = generate_with_source(model, tokenizer(text).input_ids, max_new_tokens=16)
        assert bw.pipeline(file).generate(text, max_new_tokens=16).token_ids == wanted


@pytest.mark.slow
def test_a_model_that_cannot_be_run_in_steps_still_gives_logits(tmp_path, command, fail):
    folder = save_generator(tmp_path, "OPTForCausalLM", ffn_dim=32, word_embed_proj_dim=64)
    status, _, err = command("export", folder, "-o", file := tmp_path / "opt.bwx")
    assert (status, "cannot generate: its cumsum" in err) == (0, True)
    assert bw.runtime.load(file)("A film")["logits"].ndim == 3
    assert "works across the tokens" in fail("generate", file, "--prompt", "A")


def test_the_file_still_gives_all_the_logits_and_holds_its_weights_once(file, program, source):
    ids = torch.tensor([draw_ids(9), draw_ids(9, 1)])
    found = program(ids, torch.ones_like(ids))["logits"]
    np.testing.assert_allclose(found, source[1](ids).logits, atol=1e-4)
    assert list(program.entries) == ["step"]
    assert file.stat().st_size < 4 * source[1].num_parameters() + 80_000


def test_a_chat_goes_through_its_template(generator, source):
    tokenizer, model = source
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    wanted = generate_with_source(model, ids, max_new_tokens=12, repetition_penalty=1.7)
    found = generator.generate(MESSAGES, max_new_tokens=12, repetition_penalty=1.7)
    assert (found.token_ids, found.text) == (
        wanted,
        tokenizer.decode(wanted, skip_special_tokens=True),
    )


def test_a_template_cannot_leave_the_sandbox(program):
    settings = program._definition.notes.generation
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    changed = type(settings)(**vars(settings) | {"chat_template": template})
    with pytest.raises(ValueError, match=r"template failed.*unsafe"):
        bw.pipeline(program._with_notes(generation=changed)).generate(MESSAGES)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.7), (8, 0.8)])
def test_samples_follow_the_distribution_of_transformers(top_k, top_p):
    logits = torch.randn(1, 30, generator=torch.Generator().manual_seed(0))
    warpers = transformers.TopKLogitsWarper(top_k or 30), transformers.TopPLogitsWarper(top_p)
    odds = warpers[1](None, warpers[0](None, logits / 0.8)).double().softmax(1)[0].numpy()
    sampler = Sampler(0.8, top_k, top_p, seed=0)
    counts = Counter(sampler.choose(logits[0].numpy()) for _ in range(3000))
    assert set(counts) <= set(kept := np.flatnonzero(odds).tolist())
    assert stats.chisquare([counts[token] for token in kept], 3000 * odds[kept]).pvalue > 0.01


def test_a_seed_repeats_a_sample(generator):
    first, again, other = (
        generator.generate("A", temperature=1.5, seed=seed, **NEVER_ENDS).token_ids
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_pieces_never_split_a_character(source):
    tokenizer, text = source[0], "Grüße 😀, 世界!"
    stream, ids = TextStream(tokenizer.decode, [], []), tokenizer(text).input_ids
    assert not any(map(stream.add, ids))
    stream.finish()
    assert "".join(stream.pieces) == text
    assert 5 < len(stream.pieces) < len(ids)


def test_a_stream_gives_the_text_and_stops_before_a_stop_string(generator):
    whole = generator.generate(TEXTS[0], **NEVER_ENDS).text
    assert "".join(generator.stream(TEXTS[0], **NEVER_ENDS)) == whole
    stop = whole[9:15]
    found = generator.generate(TEXTS[0], stop=["never", stop], **NEVER_ENDS)
    assert (found.text, found.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert "".join(generator.stream(TEXTS[0], stop=stop, **NEVER_ENDS)) == found.text


def test_cancelling_frees_the_pages(generator):
    stream = generator.stream(draw_ids(150), min_new_tokens=200)
    next(stream)
    assert generator.tokens_in_use == 192
    stream.close()
    assert generator.tokens_in_use == 0


def test_a_timeout_stops_it(generator):
    with pytest.raises(TimeoutError, match="timeout of 0 s"):
        generator.generate(TEXTS[0], timeout=0)
    with pytest.raises(TimeoutError):
        list(generator.stream(TEXTS[0], timeout=0))
    assert not generator.tokens_in_use
    assert generator.generate(TEXTS[0], max_new_tokens=2, timeout=60).token_ids


def test_decoding_makes_no_plan_and_loads_no_kernel(program, generator):
    generator.generate([5], max_new_tokens=2)
    before = program._requests.state.engine.plans, len(kernel.load_seconds())
    found = generator.generate([5], max_new_tokens=1000, min_new_tokens=1000, drafts=False)
    assert (len(found.token_ids), found.finish_reason) == (CONTEXT - 1, "length")
    assert (program._requests.state.engine.plans, len(kernel.load_seconds())) == before


def test_a_shared_beginning_is_read_once(program, generator):
    shared = draw_ids(140)
    assert generator.generate([*shared, 7], **NEVER_ENDS).reused_tokens == 0
    found = generator.generate([*shared, 9, 9], **NEVER_ENDS)
    assert found.reused_tokens == 128
    assert found.token_ids == bw.pipeline(program).generate([*shared, 9, 9], **NEVER_ENDS).token_ids


def test_sequences_join_and_leave_a_batch_and_wait_for_room(program, generator):
    prompts = [draw_ids(length, length) for length in (1, 300, 64, 7, 129, 63, 20)]
    alone = [generator.generate(prompt, **NEVER_ENDS).token_ids for prompt in prompts]
    tight = bw.pipeline(program, cache_tokens=448)
    assert [one.token_ids for one in tight.generate_batch(prompts, **NEVER_ENDS)] == alone
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda prompt: tight.generate(prompt, **NEVER_ENDS).token_ids, prompts)
        assert list(found) == alone
    assert tight.tokens_in_use == 0
    with pytest.raises(ValueError, match="raise cache_tokens"):
        bw.pipeline(program, cache_tokens=64).generate(prompts[1])


def test_an_interrupted_step_harms_no_other_request(generator, monkeypatch):
    wanted, step = generator.generate(LONG, **NEVER_ENDS).text, Stepper.step
    stream = generator.stream(LONG, **NEVER_ENDS)
    first = next(stream)

    def interrupt(*arguments):
        step(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Stepper, "step", interrupt)
        generator.generate("Another")
    assert first + "".join(stream) == wanted
    assert generator.tokens_in_use == 0


def test_drafts_save_steps_and_change_no_token(generator, monkeypatch):
    """A mask of one token makes the model fall into a cycle."""
    sizes, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda *x: sizes.append(len(x[1][0].tokens)) or step(*x))
    for mask in bw.masks.sliding_window(CONTEXT, 1, block=64), None:
        options, _ = {"max_new_tokens": 150, "min_new_tokens": 150, "mask": mask}, sizes.clear()
        drafted = generator.generate(draw_ids(8) * 3, **options).token_ids
        assert mask is None or (len(sizes) < 75 and 8 in sizes)
        assert drafted == generator.generate(draw_ids(8) * 3, drafts=False, **options).token_ids


def test_a_window_with_sinks_is_obeyed_and_frees_pages(program, source):
    positions = np.arange(CONTEXT)
    behind = positions[:, None] - positions
    allowed = (behind >= 0) & ((behind < 50) | (positions < 4))
    generator, ids = bw.pipeline(program), draw_ids(300)
    options = {"mask": bw.Mask.from_dense(allowed, block=64), **NEVER_ENDS}
    stream = generator.stream(ids, **options)
    next(stream)
    assert generator.tokens_in_use <= 192
    stream.close()
    found = generator.generate(ids, **options).token_ids
    given = torch.tensor(allowed[None, None, :320, :320])
    logits = source[1](torch.tensor([ids + found]), attention_mask=given).logits[0, 299:-1]
    assert logits.index_fill(1, torch.tensor(2), -np.inf).argmax(1).tolist() == found
    assert found != generator.generate(ids, **NEVER_ENDS).token_ids


@pytest.mark.parametrize(("cache", "share"), [("float16", 0.5), ("int8", 0.32)])
def test_a_narrow_cache_is_smaller_and_nearly_the_same(program, generator, cache, share):
    narrow, prompts = bw.pipeline(program, cache=cache), [draw_ids(90, n) for n in range(20)]
    assert narrow._stepper.page_bytes <= share * generator._stepper.page_bytes
    sides = (one.generate_batch(prompts, max_new_tokens=1) for one in (generator, narrow))
    assert sum(a.token_ids == b.token_ids for a, b in zip(*sides, strict=True)) >= 18


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("", {}, ValueError, "is empty"),
        ([5] * CONTEXT, {}, ValueError, "400 tokens, but this model takes at most 399"),
        ("a" * 10**7, {}, ValueError, "far past"),
        ([320], {}, ValueError, "token's id"),
        (["a", "b"], {}, TypeError, "generate_batch"),
        ([{"role": "user"}], {}, TypeError, "message 1"),
        ("a", {"temperature": -1}, ValueError, "temperature"),
        ("a", {"top_p": 0}, ValueError, "top_p"),
        ("a", {"stop": ""}, ValueError, "cannot be empty"),
        ("a", {"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ("a", {"do_sample": True}, TypeError, "no option 'do_sample'"),
        ("a", {"temperature": 1, "num_beams": 2}, ValueError, "does not sample"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_mistakes_are_named(generator, prompt, options, error, message):
    for call in generator.generate, generator.stream:
        with pytest.raises(error, match=message):
            call(prompt, **options)


def test_the_command_answers_and_chats(file, generator, succeed, fail, monkeypatch):
    def say(*texts):
        roles = "user", "assistant", "user"
        chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return generator.generate(chat, max_new_tokens=9).text

    command = "generate", file, "--max-new-tokens", 9
    assert succeed(*command, "--prompt", "Hi") == say("Hi") + "\n"
    record = json.loads(succeed(*command, "--prompt", "Hi", "--raw", "--json"))
    assert record["token_ids"] == generator.generate("Hi", max_new_tokens=9).token_ids
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\r\n\nAnd?\n"))
    assert succeed(*command) == f"{say('Hi')}\n{say('Hi', say('Hi'), 'And?')}\n"
    assert "takes at most 399" in fail(*command, "--prompt", LONG * 5)
    assert "a cache must be" in fail(*command, "--prompt", "Hi", "--cache", "int4")


def test_a_long_chat_forgets_its_oldest_messages_and_leaves_room_to_answer(
    file, command, monkeypatch
):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{LONG}\n" * 4))
    status, _, err = command("generate", file, "--max-new-tokens", 60)
    assert (status, "oldest messages are forgotten" in err) == (0, True)
    assert "cut at --max-new-tokens" in err
    assert "the end of the context" not in err


def test_a_message_that_is_too_long_is_left_out_of_the_chat(file, command, monkeypatch):
    answers = []
    for lines in "Hi\nAnd?", f"Hi\n{LONG * 5}\nAnd?":
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        answers.append(command("generate", file, "--max-new-tokens", 5))
    assert answers[0][:2] == answers[1][:2]
    assert "left out" in answers[1][2]
    assert "forgotten" not in answers[1][2]


def test_spaces_are_cleaned_up_as_transformers_does_it(source):
    tokenizer, text = source[0], "It is n't 5 € , it 's ' more ' . No"
    stream = TextStream(tokenizer.decode, [], [], cleans=True)
    assert not any(map(stream.add, tokenizer(text).input_ids))
    stream.finish()
    assert "".join(stream.pieces) == tokenizer.clean_up_tokenization(text) != text


def test_sampling_is_among_the_50_likeliest_unless_told_otherwise(generator, source):
    likeliest = set(source[1](torch.tensor([[5]])).logits[0, 0].topk(50).indices.tolist())
    for top_k, is_within in (None, True), (0, False):
        options = {"max_new_tokens": 1, "temperature": 9, "top_k": top_k}
        found = {generator.generate([5], seed=n, **options).token_ids[0] for n in range(20)}
        assert (found <= likeliest) == is_within


def test_it_imports_no_pytorch(file):
    code = "import sys; sys.modules['torch'] = None; from blockwright.cli import main; main()"
    arguments = "generate", file, "--prompt", "Hi", "--max-new-tokens", "3"
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)


def test_an_encoder_decoder_runs_on_a_file_and_is_evaluated(
    generator_file, succeed, fail, tmp_path
):
    file = generator_file(T5)
    wanted = [one.text for one in bw.pipeline(file).generate_batch(TEXTS[:3])]
    rows = ({"text": text, "target": out} for text, out in zip(TEXTS, wanted, strict=False))
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = parse_lines(succeed("run", file, data, "--text-column", "text"))
    assert [record["generated_text"] for record in found] == wanted
    result = json.loads(succeed("evaluate", file, "--data", data, "--json"))
    assert [row["value"] for row in result["quality"]] == [0, 1]
    assert "gives texts" in fail("run", file, data, "-o", tmp_path / "out.npz")


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "most"), [("int8", 0.03), ("int4", 0.25)])
def test_narrow_weights_generate_as_their_whole_graph_does(tmp_path, storage, most):
    """With smaller weights than the others have, whose attention is so sharp that errors grow."""
    folder = save_generator(tmp_path / "model", LLAMA, initializer_range=0.05)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data[5] = 30  # an outlier, so that the tied layer is smoothed
    model.model.embed_tokens.weight.data[:, 5] /= 5
    model.save_pretrained(folder)
    (data := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    program = bw.runtime.load(path := export_folder(folder, storage, "int8", data=data))
    source = load_source(path)
    tensors = program.disassemble()[1].values()
    assert sum(tensor.size == 320 * 64 for tensor in tensors) == 1, "the tied table"
    lookups = [node for node in program._definition.graph.nodes if node.op.name == "gather"]
    assert any(len(node.inputs) == 4 and node.op.rotation for node in lookups)
    assert path.stat().st_size < (folder / "model.safetensors").stat().st_size / 2
    ids = source[0](LONG).input_ids
    found = bw.pipeline(program, cache="float32").generate(ids, max_new_tokens=8).token_ids
    given = torch.tensor([ids + found])
    logits, exact = (
        program(given, torch.ones_like(given))["logits"],
        source[1](given).logits.numpy(),
    )
    assert logits[0, len(ids) - 1 : -1].argmax(1).tolist() == found
    in_torch = bw.to_module(program)(given, torch.ones_like(given))["logits"].numpy()
    for one in logits, in_torch, program.interpret(given, torch.ones_like(given))["logits"]:
        assert np.linalg.norm(one - exact) < most * np.linalg.norm(exact)


@pytest.mark.slow
def test_an_encoder_decoder_is_calibrated_on_what_it_writes(generator_file, succeed, tmp_path):
    (data := tmp_path / "texts.txt").write_text("\n".join(TEXTS[:3]))
    source, options = generator_file(T5), ("--activations", "int8", "--data", data, "--json")
    report = json.loads(
        succeed("export", source.parent, "-o", file := tmp_path / "a.bwx", *options)
    )
    assert report["calibration_items"] == 3
    found, wanted = (bw.pipeline(f).generate(TEXTS[5], max_new_tokens=2) for f in (file, source))
    assert found == wanted

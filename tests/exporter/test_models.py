"""Tiny random models of transformers' architectures, dense and pruned."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from programs import assert_agrees, exported, operators
from text_models import assert_rows_repeat, tiny, tokens

import blockwright as bw
from blockwright.finishing.precision import Precision
from blockwright.nn.hf.loading import ModelLoader
from blockwright.program.printing import print_program
from blockwright.workflows.export import ExportSettings, read_image_size, run_export

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "sparsity", "options"),
    [
        ("DistilBertForSequenceClassification", 0, {"hidden_dim": 64}),
        ("DistilBertForSequenceClassification", 0.5, {"hidden_dim": 64}),
        ("BertForQuestionAnswering", 0.5, {}),
        ("BertModel", 0, {"attn_implementation": "eager"}),
        ("RobertaForSequenceClassification", 0.5, {}),
        ("XLMRobertaForMaskedLM", 0, {}),
        ("AlbertModel", 0.5, {"embedding_size": 16}),
        ("ElectraForTokenClassification", 0.5, {"embedding_size": 16}),
        ("MPNetModel", 0.5, {}),
        ("DebertaV2Model", 0.5, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
        ("ModernBertModel", 0.5, {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3}),
        ("GPT2LMHeadModel", 0, {}),
        ("GPT2ForSequenceClassification", 0.5, {}),
        ("LlamaForCausalLM", 0, {"num_key_value_heads": 1}),
        ("LlamaForCausalLM", 0.5, {}),
    ],
)
def test_text_models_run_at_any_batch_and_length(name, sparsity, options, tmp_path):
    model = tiny(name, sparsity, **options)
    program = exported(tmp_path, model, kwargs=tokens(7))
    notes = program._definition.notes
    assert (notes.batches, set(notes.padding)) == (True, {"input_ids", "attention_mask"})
    for lengths in ((1,), (70, 3, 40)):
        assert_agrees(program, model, **tokens(*lengths))
    assert program.skips_padding == (name != "DebertaV2Model")
    in_bytes = Precision.parse(None, None, "int8").store_weights(program._definition.graph)
    for graph in (program._definition.graph, in_bytes) if program.skips_padding else ():
        rounded = bw.runtime.assemble(*print_program(replace(program._definition, graph=graph)))
        # To give the padded places of a per-token output, a call may need the padded graph.
        in_a_call = "Classif" in name or rounded._requests.unpadded_runner.unpadded.can_give_padding
        assert_rows_repeat(rounded, tokens(70, 3, 40, 1, 17, 64, 65), in_a_call=in_a_call)


@pytest.mark.parametrize("sparsity", [0, 0.5])
def test_vit(sparsity, tmp_path):
    model = tiny("ViTForImageClassification", sparsity, image_size=32, patch_size=8)
    program = exported(tmp_path, model, torch.randn(1, 3, 32, 32))
    assert_agrees(program, model, images := torch.randn(3, 3, 32, 32))
    graph = Precision.parse(None, None, "int8").store_weights(program._definition.graph)
    masks = [node.inputs[3] for node in graph.nodes if node.op.name == "integer_attention"]
    assert masks == [None, None]
    in_bytes = bw.runtime.Program(replace(program._definition, graph=graph))
    found, wanted = (run(images)["logits"] for run in (in_bytes, program))
    assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)


def test_a_saved_dinov2_takes_the_images_of_its_processor(tmp_path):
    model = tiny("Dinov2Model", 0.5, image_size=40, patch_size=8)
    bw.save(model, tmp_path)
    settings = {"size": {"shortest_edge": 32}, "crop_size": {"height": 24, "width": 16}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    run_export(ExportSettings(str(tmp_path)), tmp_path / "model.bwx", print)
    assert_agrees(bw.runtime.load(tmp_path / "model.bwx"), model, torch.randn(3, 3, 24, 16))


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"size": 224, "crop_pct": 0.875}, (224, 224)),
        ({"size": 256, "crop_size": 224}, (224, 224)),
        ({"size": {"height": 8, "width": 6}, "crop_size": 4, "do_center_crop": False}, (8, 6)),
        ({"size": {"shortest_edge": 384}}, (384, 384)),
        ({"size": 224, "do_resize": False}, None),
    ],
)
def test_each_way_that_a_processor_gives_its_size(settings, size, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert read_image_size(ModelLoader(str(tmp_path))) == size


def test_a_saved_bfloat16_llama_needs_only_its_tokenizer_beside_it(tmp_path):
    model = tiny("LlamaForCausalLM", num_key_value_heads=1, tie_word_embeddings=True).bfloat16()
    bw.save(bw.sparsify(model, 0.5), tmp_path)
    arguments = ExportSettings(str(tmp_path)), tmp_path / "model.bwx", print
    with pytest.raises(ValueError, match="tokenizer"):
        run_export(*arguments)
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "dull"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(
        tmp_path
    )
    run_export(*arguments)
    program = bw.runtime.load(tmp_path / "model.bwx")
    assert_agrees(program, model, **tokens(9, 4))
    assert program("dull")["logits"].shape == (1, 3, 150)


def test_resnet_folds_everything_into_its_convolutions(tmp_path):
    torch.manual_seed(0)
    sizes = {"depths": [2, 2], "hidden_sizes": [8, 48], "embedding_size": 8}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(layer_type="basic", **sizes)
    )
    model(torch.randn(4, 3, 40, 40))
    program = exported(tmp_path, model, torch.randn(2, 3, 40, 40))
    assert_agrees(program, model, torch.randn(3, 3, 40, 40))
    kernels = [
        name for name in operators(program) if name not in ("slice", "reshape", "transpose", "pad")
    ]
    assert kernels == ["conv", "fused", *["conv"] * 9, "mean", "linear"]


def test_a_transformer_layer_is_seven_kernels_and_the_last_computes_one_token(tmp_path):
    program = exported(tmp_path, tiny("BertForSequenceClassification", 0.5), kwargs=tokens(7))
    kernels = [kernel.operator for kernel in program.profile(**tokens(9)).kernels]
    layer = ["linear", "attention", "linear", "fused", "linear", "linear", "fused"]
    last = ["gather", "linear", *layer, "linear", "tanh", "linear"]  # of each first token
    assert kernels[-19:] == [*layer, *last]
    nodes = program._definition.graph.nodes
    assert {node.outputs[0].shape[1] for node in nodes if "1.output" in node.layer} == {1}


@pytest.mark.parametrize(
    ("weights", "tolerance", "most"),
    [("float16", 0.01, 0.65), ("bfloat16", 0.05, 0.65), ("int8", 0.1, 0.45)],
)
def test_narrow_weights_and_a_tied_table(weights, tolerance, most, tmp_path):
    model, given = tiny("GPT2LMHeadModel", 0.5, vocab_size=1000), tokens(20, 11)
    whole = bw.export(model, (), tmp_path / "whole.bwx", kwargs=given)
    assert whole.file_bytes < 1.5 * 1000 * 32 * 4 + 2 * 12 * 32 * 32 * 4
    report = bw.export(model, (), tmp_path / "narrow.bwx", kwargs=given, storage=weights)
    assert report.file_bytes < most * whole.file_bytes
    assert report.stored_error > report.error
    program = bw.runtime.load(tmp_path / "narrow.bwx")
    assert_agrees(program, model, **given, tolerance=tolerance)
    np.testing.assert_allclose(
        program(**given)["logits"], program.interpret(**given)["logits"], atol=1e-4
    )

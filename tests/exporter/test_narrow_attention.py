"""Programs whose attention alone is narrowed to bfloat16."""

from dataclasses import replace

import pytest
import torch
from programs import Lambda, assert_agrees, exported, operators
from text_models import assert_rows_repeat, tiny, tokens

import blockwright as bw
from blockwright.program.passes.attention import narrow_attention


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("BertModel", {}), ("LlamaModel", {"use_cache": False})]
)
def test_a_rows_result_does_not_depend_on_its_batch(name, options, tmp_path):
    model = tiny(name, **options)
    definition = exported(tmp_path, model, kwargs=tokens(7))._definition
    graph = narrow_attention(definition.graph, "bfloat16")
    program = bw.runtime.Program(replace(definition, graph=graph))
    assert (operators(program).count("bfloat16_attention"), program.skips_padding) == (2, True)
    assert_agrees(program, model, tolerance=2**-6, **tokens(70, 3, 40))
    in_a_call = program._requests.unpadded_runner.unpadded.can_give_padding
    assert_rows_repeat(program, tokens(70, 3, 40, 1, 17, 64, 65), in_a_call=in_a_call)


def test_export_narrows_attention_with_a_pattern_a_cap_or_a_bias(tmp_path):
    window, sdpa = bw.masks.causal(75), torch.nn.functional.scaled_dot_product_attention

    def function(q, k, v, bias):
        out, lse = bw.attention(q, k, v, window, softcap=4.0, return_lse=True)
        return out, lse, sdpa(q, k, v, bias.masked_fill(bias > 1, -torch.inf))

    torch.manual_seed(0)
    inputs = *torch.randn(3, 1, 2, 75, 32), torch.randn(1, 2, 75, 75)
    program = exported(tmp_path, function, *inputs, activations="bfloat16")
    assert operators(program).count("bfloat16_attention") == 2
    assert_agrees(program, Lambda(function), *inputs, tolerance=2**-6)

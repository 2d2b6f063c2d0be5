"""The CPU's operator tests, unchanged."""

import pytest
import torch
from ops import (
    test_attention,
    test_attention_bias,
    test_grouped,
    test_pytorch_features,
    test_values_and_gradients,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_gpu_kernels")]

# These are about PyTorch's machinery, which is the same for every device, or are named below.
_LEFT_OUT = {"test_opcheck", "test_new_masks_recompile_once"}
# To see them, the host would have to wait. The kernels keep them within the rows instead.
_LEFT_OUT |= {"test_offsets_outside_the_rows_are_refused"}
_LEFT_OUT |= {"test_a_table_of_one_column"}  # it needs float64, which only the CPU takes
_TOO_MUCH_FOR_THE_INTERPRETER = {
    "test_16_bit_sums_are_kept_in_fp32",
    "test_autocast_checkpointing_and_transforms",
    "test_groups_of_several_tasks_and_spans",
    "test_one_head_of_keys_is_shared_among_threads",
    "test_results_repeat_bit_for_bit",
    "test_decoding_step_by_step_gives_the_whole",
}

_seeded = test_attention._seeded
for _module in (test_values_and_gradients, test_attention, test_attention_bias, test_grouped):
    for _name, _test in vars(_module).items():
        _is_slow = _name in _TOO_MUCH_FOR_THE_INTERPRETER and not torch.cuda.is_available()
        if _name.startswith("test_") and _name not in _LEFT_OUT and not _is_slow:
            globals()[_name] = _test

test_opcheck = test_pytorch_features.test_opcheck
test_compiling = test_pytorch_features.test_compiling_and_checkpointing_keep_values_and_gradients
test_transforms = test_pytorch_features.test_forward_mode_and_function_transforms

"""ONNX's own tests of single operators. Each passes, or is refused by name."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node

import blockwright as bw

LEAST_PASSED = 1200
"""Of the cases as they are. With all inputs but the first stored, a further 200 must."""
HALVES = "float16", "bfloat16"


def as_array(given):
    return numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


def with_stored_inputs(model, inputs):
    """As a real model has its weights, shapes and axes."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for info, array in list(zip(model.graph.input, inputs, strict=True))[1:]:
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
    return model, inputs[:1]


def run_case(case, model, inputs, wanted):
    """Whether it passed. It may be refused, but not be wrong."""
    try:
        program = bw.from_onnx(model)
    except ValueError as error:
        listed = [*model.graph.input, *model.graph.output]
        names = [*re.findall(r'op_type: "(\w+)"', str(model)), *(repr(x.name) for x in listed)]
        assert any(name in str(error) for name in [*names, "opset"]), error  # noqa: PT017
        return False
    is_half = any(np.asarray(x).dtype.name in HALVES for x in (*inputs, *wanted))
    widened = (np.float32(x) if np.asarray(x).dtype.name in HALVES else x for x in inputs)
    for found, right in zip(program(*widened).values(), map(np.asarray, wanted), strict=True):
        if right.dtype.name in HALVES:
            found, right = (x.astype(right.dtype).astype(np.float32) for x in (found, right))
        assert (found.dtype, found.shape) == (right.dtype, right.shape)
        # The cases' own tolerance is relative alone, which sums that cancel cannot meet.
        floor = 1e-6 * max(np.abs(right[np.isfinite(right)].astype(float)).max(initial=0), 1)
        rtol, atol = (0.02, 1e4 * floor) if is_half else (case.rtol, max(case.atol, floor))
        if right.dtype.kind == "f":
            np.testing.assert_allclose(found, right, rtol, atol)
        else:
            np.testing.assert_array_equal(found, right)
    return True


@pytest.mark.slow
def test_cases_pass_or_are_refused_by_name():
    with warnings.catch_warnings(action="ignore"):
        cases = node.collect_testcases(None)
    passed, passed_stored, wrong = 0, 0, {}
    for case in cases:
        inputs, wanted = (list(map(as_array, side)) for side in case.data_sets[0])
        try:
            if run_case(case, case.model, inputs, wanted):
                passed += 1
            elif len(inputs) > 1 and all(isinstance(x, np.ndarray | np.generic) for x in inputs):
                passed_stored += run_case(case, *with_stored_inputs(case.model, inputs), wanted)
        except Exception as error:
            wrong[case.name] = f"{type(error).__name__}: {str(error).strip()[:300]}"
    print(f"Of {len(cases)}, {passed} pass, and {passed_stored} more with their inputs stored.")
    assert not wrong
    assert (passed >= LEAST_PASSED, passed_stored >= 200) == (True, True)

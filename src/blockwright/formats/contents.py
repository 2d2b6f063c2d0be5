"""What a BTF file or a TFRecord holds, for `blockwright inspect`."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError
from blockwright.formats import btf, tf_example, tfrecord


def summarise_btf(path: Path) -> dict[str, Any]:
    tensors = [
        {
            "dtype": array.dtype.name,
            "shape": list(array.shape),
            "nonzero": int(np.count_nonzero(array)),
        }
        for array in btf.decode(path.read_bytes())
    ]
    return {"format": "btf", "tensors": tensors}


def _name_type(feature: Any) -> str:
    if isinstance(feature, np.ndarray):
        return str(feature.dtype)
    is_sequence = feature and not isinstance(feature[0], bytes)
    return f"sequence of {_name_type(feature[0])}" if is_sequence else "bytes"


def summarise_tfrecord(path: Path) -> dict[str, Any]:
    """It reads every record, and so checks every checksum."""
    features = defaultdict[tuple[str, str], dict[str, int]](dict)
    records = others = 0
    with path.open("rb") as file:
        for payload in tfrecord.read_payloads(file):
            records += 1
            try:
                example = tf_example.decode(payload)
            except FormatError:
                others, example = others + 1, {}
            for name, feature in example.items():
                counts, length = features[name, _name_type(feature)], len(feature)
                counts["records"] = counts.get("records", 0) + 1
                counts["shortest"] = min(counts.get("shortest", length), length)
                counts["longest"] = max(counts.get("longest", length), length)
    rows = [
        {"name": name, "type": kind, **counts} for (name, kind), counts in sorted(features.items())
    ]
    return {"format": "tfrecord", "records": records, "not_examples": others, "features": rows}

"""How far one runtime's answer is from another's."""

from typing import Any

import numpy as np

FLOAT_TOLERANCE = 1e-3
PRECISION_TOLERANCES = {"int16": 3e-3, "bfloat16": 0.08, "int8": 0.05}
# A quantised graph amplifies a single rounding step, so whole models agree only loosely.
QUANTISED_TOLERANCES = {"minilm-int8": 0.3, "resnet50-qdq": 0.05, "smollm2-q4": 0.05}


def distance(got: Any, want: Any) -> float:
    """Relative L2 error of the worst output; infinite where structure or labels differ."""
    if isinstance(want, dict):
        if not isinstance(got, dict) or got.keys() != want.keys():
            return np.inf
        return distance(np.array([got[key] for key in want]), np.array(list(want.values())))
    if isinstance(want, list):
        if not isinstance(got, list) or len(got) != len(want):
            return np.inf
        return float(np.max(list(map(distance, got, want)), initial=0))
    if got.shape != want.shape or got.dtype != want.dtype:
        return np.inf
    if want.dtype.kind != "f":
        return 0 if np.array_equal(got, want) else np.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    return float(np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-3))

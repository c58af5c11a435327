"""What onnxruntime has and ortpy lacks, and what to do instead."""

from __future__ import annotations

import re
from typing import NoReturn

import ortpy

NEEDS_REAL_PACKAGE = (
    "It belongs to onnxruntime's offline tools, which ortpy takes from the real package. Install "
    "that (in place of ortpy's stand-in wheel, if you have it) and start the program with `ortpy "
    "exec`, or run this step in another environment."
)
# The first pattern that is found in a name gives its advice.
ADVICE = {
    r"\.(quantization|tools|transformers|datasets|quantize_\w+)\b": NEEDS_REAL_PACKAGE,
    r"training": "ortpy only runs models: train with onnxruntime-training, without ortpy.",
    r"Adapter|adapter": "Merge the LoRA adapter into the model's weights, and export it again.",
    r"Sparse|sparse": "Feed dense arrays. Sparse initializers within a model are read.",
    r"Compil|ModelPackage": "To start quickly, set SessionOptions.cache_dir.",
    r"logger": "Messages go to the `logging` logger named ortpy: give that a handler.",
    r"Ep[A-Z]|_ep_|epdevice|[Pp]rovider|[Dd]evice|cuda|Stream|tuning|captured": (
        "ortpy runs on the CPU alone: leave this call out."
    ),
    r"": "Leave it out, or run this program on onnxruntime itself.",
}
ABSENT_METHODS = {
    "InferenceSession": """create_ortvalue_from_shape_and_type get_input_epdevices
        get_provider_graph_assignment_info get_tuning_results release_captured_graph
        run_with_ortvaluevector set_ep_dynamic_options set_tuning_results""",
    "SessionOptions": """add_provider add_provider_for_devices clear_ep_context_data_read_func
        has_providers set_ep_context_data_read_func set_load_cancellation_flag
        set_provider_selection_policy set_provider_selection_policy_delegate""",
    "RunOptions": "add_active_adapter",
    "OrtValue": "as_sparse_tensor ort_value_from_sparse_tensor",
    "IOBinding": "get_outputs_as_ortvaluevector",
}


def explain(name: str) -> str:
    advice = next(text for pattern, text in ADVICE.items() if re.search(pattern, name))
    return f"ortpy, which stands in for onnxruntime here, has no {name}. {advice}"


def get_example(name: str) -> NoReturn:
    raise FileNotFoundError(explain(f"onnxruntime.datasets example {name!r}"))


class Absent:
    """Stands where a method would. `hasattr` is false for it, and using it says why."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(explain(self.name))


def explain_absent_methods(class_name: str) -> None:
    """Not by a `__getattr__`, which would slow every use of an attribute in a call of `run`."""
    for method in ABSENT_METHODS.get(class_name, "").split():
        setattr(getattr(ortpy, class_name), method, Absent(f"onnxruntime.{class_name}.{method}"))

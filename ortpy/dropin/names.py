"""The modules that ortpy provides under onnxruntime's name, and where each of their names lives."""

from __future__ import annotations

import ortpy
from ortpy import errors

ROOT = "onnxruntime"
OWN_NAMES = ("Decoder", "map_dask", "replace_onnxruntime", *errors.__all__)

# Classes that `except` clauses name, and ortpy never raises.
UNRAISED = (
    *("DeviceReset", "EPFail", "EngineError", "ModelLoadCanceled", "ModelLoaded"),
    *("ModelRequiresCompilation", "NoModel", "NotFound"),
)
globals().update({name: type(name, (errors.Fail,), {"__module__": __name__}) for name in UNRAISED})

# A name's home is a module, followed by a colon and its name there if that is another.
_API = {name: "ortpy" for name in ortpy.__all__ if name not in OWN_NAMES}
_API["SessionIOBinding"] = "ortpy:IOBinding"
_NATIVE = _API | dict.fromkeys(errors.__all__, "ortpy.errors") | dict.fromkeys(UNRAISED, __name__)
_BACKEND = dict.fromkeys(
    ("is_compatible", "prepare", "run", "supports_device"), "ortpy.dropin.backend"
)

NATIVE_MODULES = (f"{ROOT}.capi._pybind_state", f"{ROOT}.capi.onnxruntime_pybind11_state")
MODULES: dict[str, dict[str, str]] = {
    ROOT: _API,
    f"{ROOT}.backend": _BACKEND,
    f"{ROOT}.backend.backend": _BACKEND | {"OnnxRuntimeBackend": "ortpy.dropin.backend"},
    f"{ROOT}.backend.backend_rep": {"OnnxRuntimeBackendRep": "ortpy.dropin.backend"},
    f"{ROOT}.capi": {},
    **dict.fromkeys(NATIVE_MODULES, _NATIVE),
    f"{ROOT}.capi.onnxruntime_inference_collection": _API | {"Session": "ortpy:InferenceSession"},
    f"{ROOT}.datasets": {"get_example": "ortpy.dropin.omissions"},
    f"{ROOT}.transformers": {},
    f"{ROOT}.transformers.io_binding_helper": {"TypeHelper": "ortpy.dropin.type_helper"},
}

"""onnxruntime.backend: as ortpy.backend, but it returns lists and takes options as keywords."""

from __future__ import annotations

from typing import Any

from ortpy import backend
from ortpy.options import RunOptions, SessionOptions
from ortpy.session import InferenceSession

# Keywords may come from a test harness or a request, so none of them may name a file to write.
WRITES_FILES = ("cache_dir", "enable_profiling", "optimized_model_filepath", "profile_file_prefix")


class OnnxRuntimeBackendRep(backend.PreparedModel):
    def run(self, inputs: Any, run_options: RunOptions | None = None, **kwargs: Any) -> Any:
        return list(super().run(inputs, run_options))


class OnnxRuntimeBackend(backend.Backend):
    @classmethod
    def is_compatible(cls, model: Any, device: str | None = None, **kwargs: Any) -> bool:
        return cls.supports_device(device or "CPU")

    @classmethod
    def prepare(
        cls,
        model: Any,
        device: str | None = None,
        sess_options: SessionOptions | None = None,
        **kwargs: Any,
    ) -> OnnxRuntimeBackendRep:
        """`model` may also be a session, or a model that is prepared already."""
        if isinstance(model, OnnxRuntimeBackendRep):
            return model
        if not isinstance(model, InferenceSession):
            options = (sess_options or SessionOptions()).__copy__()
            for name, value in kwargs.items():
                if name in WRITES_FILES:
                    raise RuntimeError(f"the backend does not take the option {name}")
                if name in SessionOptions.__annotations__:
                    setattr(options, name, value)
            model = super().prepare(model, device or "CPU", options).session
        return OnnxRuntimeBackendRep(model)

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str | None = None, **kwargs: Any) -> Any:
        return cls.prepare(model, device, **kwargs).run(inputs)


is_compatible = OnnxRuntimeBackend.is_compatible
prepare = OnnxRuntimeBackend.prepare
run = OnnxRuntimeBackend.run_model
supports_device = OnnxRuntimeBackend.supports_device

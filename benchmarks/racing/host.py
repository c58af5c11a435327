"""The process that holds one runtime. It imports no other, and obeys requests on standard input."""

import importlib
import os
import pickle
import resource
import sys
import time
from pathlib import Path
from typing import Any

from racing import decoders
from racing.workloads import Run, Workload


def open_session(runtime: str, model: Path, threads: int, settings: dict[str, Any]) -> Run:
    module = importlib.import_module(runtime)
    options = module.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    for name, value in settings.items() if runtime == "ortpy" else ():
        setattr(options, name, value)
    session = module.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def open_openvino(model: Path, threads: int, bfloat16: bool) -> Run:
    import openvino

    precision = "bf16" if bfloat16 else "f32"
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(str(model), "CPU", config).create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True).to_tuple())


def open_oracle(model: Path) -> Run:
    """onnxruntime without its shortcuts, which saturate on AVX2 and round activations."""
    import onnx
    import onnxruntime

    proto = onnx.load(model)
    for node in proto.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1  # float32
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return lambda feed: session.run(None, feed)


def wait_until_idle() -> None:
    """Thread pools spin for a while after a run, which would slow the next runtime's turn."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


class Host:
    def __init__(self, runtime: str, threads: int) -> None:
        self.runtime, self.threads = runtime, threads

    def load(self, model: Path, workload: Workload, settings: dict[str, Any]) -> float:
        """Returns the seconds to the first answer; in a new process they include the import."""
        started = time.perf_counter()
        if self.runtime == "openvino":
            self.run = open_openvino(model, self.threads, settings.get("precision") == "bfloat16")
        else:
            self.run = open_session(self.runtime, model, self.threads, settings)
        self.workload = workload
        workload.warm_up(self.run)
        return time.perf_counter() - started

    def load_decoder(self, folder: Path, capacity: int) -> None:
        self.start = decoders.OPENERS[self.runtime](folder, self.threads, capacity)

    def time_text(self, prompt: list[int], rest: list[int]) -> tuple[float, float, Any]:
        return decoders.time_text(self.start, prompt, rest)

    def exact_answers(self, model: Path, workload: Workload) -> tuple[Any, Any]:
        run = open_oracle(model)
        workload.warm_up(run)
        first = workload.answer
        for leg in range(workload.legs):
            workload.time_leg(run, leg, 0)
        return first, workload.answer

    def unload(self) -> None:
        vars(self).pop("run", None)
        vars(self).pop("workload", None)

    def answer(self) -> list[Any]:
        return self.workload.answer

    def time_leg(self, leg: int, seconds: float) -> float:
        return self.workload.time_leg(self.run, leg, seconds)

    def peak_gflops(self, seconds: float) -> float:
        return importlib.import_module("ortpy._kernels.gemm.float_gemm").peak_gflops(seconds)

    def proportional_bytes(self) -> int:
        """A page that several processes map counts in equal shares. It needs Linux."""
        return 1024 * int(Path("/proc/self/smaps_rollup").read_text().split("Pss:")[1].split()[0])

    def peak_bytes(self) -> int:
        if sys.platform == "linux":  # where ru_maxrss would include the parent's peak
            return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def serve(runtime: str, threads: int) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # OpenVINO then falls back to a silent stub
    if hasattr(os, "sched_setaffinity"):  # the same cores for every runtime
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keeps whatever a runtime prints out of the replies

    host = Host(runtime, threads)
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(host, method)(*arguments)
        except Exception as error:
            reply = RuntimeError(" ".join(f"{type(error).__name__}: {error}".split()))
        if threads > 1:
            wait_until_idle()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))

"""Very deep and very wide graphs. As a program, it measures how their load time and memory grow.

Usage: PYTHONPATH=tests python -m safety.large_graphs [NAME...]
"""

import subprocess
import sys
import tempfile

import numpy as np
import onnx
from onnx.helper import make_node
from support import build, f32, i64

SIZES = (6_000, 60_000)
FEEDS = {"x": np.ones((1, 2, 1, 2), np.float32)}
CONSTS = {
    "w": f32([[0, 1], [1, 0]]),
    "filter": f32([[0, 1], [1, 0]]).reshape(2, 2, 1, 1),
    "signs": f32([-1, -1]).reshape(2, 1, 1),
    "ones": np.ones((1, 2, 2500, 1), np.float32),
    "shape": i64([0, 2, -1, 2]),
    "yes": np.array(True),
}
MEASURE = """
import sys, time, ortpy
from ortpy.compiler.opdef.registry import load_families
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
load_families()
start, before = time.process_time(), peak()
ortpy.InferenceSession(sys.argv[1])
print(f"{time.process_time() - start:8.2f} s {peak() - before:5.0f} MB", end="")
"""


def node(op, *inputs, to, **attributes):
    return make_node(op, inputs, [to], **attributes)


def chain(count, start, *links, to="y"):
    """Each link is an operator and its further inputs; they take turns."""
    names = [start, *(f"v{i}" for i in range(count - 1)), to]
    turns = [links[i % len(links)] for i in range(count)]
    return [node(op, names[i], *rest, to=names[i + 1]) for i, (op, *rest) in enumerate(turns)]


def readers(count, make):
    """Nodes that differ by a constant, so that none are merged."""
    nodes = [node("Constant", to=f"c{i}", value_float=float(i + 2)) for i in range(count)]
    return nodes + [make(i) for i in range(count)]


def joined(count, op="Concat", **attributes):
    return node(op, *(f"v{i}" for i in range(count)), to="y", **attributes)


def scaled(i):
    return node("Mul", "x", f"c{i}", to=f"v{i}")


GRAPHS = {
    "elementwise chain": lambda n: chain(n, "x", ["Neg"], ["Add", "x"], ["Tanh"]),
    "folded chain": lambda n: [
        *chain(n, "signs", ["Neg"], ["Mul", "signs"], to="c"),
        node("Mul", "x", "c", to="y"),
    ],
    "folded chain of weights": lambda n: [
        *chain(n, "ones", ["Neg"], to="c"),
        node("Mul", "x", "c", to="y"),
    ],
    "scales in turn": lambda n: chain(n, "x", ["Mul", "signs"], ["Add", "signs"]),
    "convolutions and scales": lambda n: chain(n, "x", ["Conv", "filter"], ["Mul", "signs"]),
    "one convolution, many scales": lambda n: [
        node("Conv", "x", "filter", to="c"),
        *chain(n, "c", ["Mul", "signs"], ["Add", "signs"]),
    ],
    "one convolution, many activations": lambda n: [
        node("Conv", "x", "filter", to="c"),
        *chain(n, "c", ["Tanh"], ["Add", "c"]),
    ],
    "products and residuals": lambda n: chain(n, "x", ["MatMul", "w"], ["Add", "x"], ["Softmax"]),
    "views": lambda n: chain(
        n, "x", ["Identity"], ["Transpose"], ["Transpose"], ["Reshape", "shape"]
    ),
    "readers of one value, joined": lambda n: [*readers(n, scaled), joined(n, axis=1)],
    "readers of one value, summed": lambda n: [*readers(n, scaled), joined(n, "Sum")],
    "copies, joined": lambda n: [
        *(node("Identity", "x", to=f"v{i}") for i in range(n)),
        joined(n, axis=1),
    ],
    "duplicates, joined": lambda n: [
        *(node("Tanh", "x", to=f"v{i}") for i in range(n)),
        joined(n, axis=1),
    ],
    "products of one value, joined": lambda n: [
        *readers(n // 2, lambda i: node("Mul", "w", f"c{i}", to=f"w{i}")),
        *(node("MatMul", "x", f"w{i}", to=f"v{i}") for i in range(n // 2)),
        joined(n // 2, axis=1),
    ],
    "convolutions of one value, joined": lambda n: [
        *readers(n // 2, lambda i: node("Mul", "filter", f"c{i}", to=f"w{i}")),
        *(node("Conv", "x", f"w{i}", to=f"v{i}") for i in range(n // 2)),
        joined(n // 2, axis=1),
    ],
    "split and joined": lambda n: [
        node("Concat", *["x"] * n, to="all", axis=0),
        make_node("Split", ["all"], [f"p{i}" for i in range(n)], num_outputs=n),
        *(node("Tanh", f"p{i}", to=f"v{i}") for i in range(n)),
        joined(n, axis=1),
    ],
    "nested joins": lambda n: [
        node("Concat", f"v{i - 1}" if i else "x", "x", to=f"v{i}" if i < n - 1 else "y", axis=1)
        for i in range(n)
    ],
}


def large_model(name, count):
    return build(GRAPHS[name](count), FEEDS, consts=CONSTS)


def main(names):
    print(f"{'nodes':36}" + "".join(f"{size:19,}" for size in SIZES))
    for name in names or GRAPHS:
        print(f"{name:36}", end="", flush=True)
        for size in SIZES:
            with tempfile.NamedTemporaryFile() as file:
                onnx.save(large_model(name, size), file)
                file.flush()
                subprocess.run([sys.executable, "-c", MEASURE, file.name], check=True)
        print()


if __name__ == "__main__":
    main(sys.argv[1:])

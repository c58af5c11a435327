"""Says what a file is, once it has turned out not to be an ONNX model."""

from __future__ import annotations

import re

from ortpy.runtime.model_files import Store

EXPORT = "export the model to ONNX first"
SIGNATURES = {
    rb"version https://git-lfs": "a Git LFS pointer: fetch the real file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--)": (
        "an HTML page: the download gave a web page in place of the file"
    ),
    rb"\s*<\?xml": "an XML document",
    rb"PK\x03\x04.*(data\.pkl|constants\.pkl)": f"a PyTorch checkpoint (a zip archive): {EXPORT}",
    rb"PK\x03\x04.*\.npy": "a zip archive of numpy arrays (.npz)",
    rb"PK\x03\x04": "a zip archive: unpack it first",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as an old PyTorch checkpoint: {EXPORT}",
    rb"....ORTM": "an .ort file, onnxruntime's own format: use the .onnx file behind it",
    rb"....TFL3": f"a TensorFlow Lite model: {EXPORT}",
    rb"\x1f\x8b": "a gzip archive: unpack it first",
    rb".{257}ustar": "a tar archive: unpack it first",
    rb"GGUF": "a GGUF model",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model: {EXPORT}",
    rb"\x93NUMPY": "a numpy array (.npy)",
    rb'....\0\0\0\0\{"': f"a safetensors file, which holds weights but no graph: {EXPORT}",
    rb"\0{16}": "zeros at its start, as an unfinished download leaves",
    rb'(\xef\xbb\xbf)?\s*\{\s*"': "JSON text",
    rb"[\t\n\r -~]+\Z": "text",
}


def explain_wrong_file(store: Store, needed_size: int = 0) -> str:
    head = store.read(0, min(store.size, 512))
    if not head:
        return f"{store.name} is empty"
    starts_like_a_model = head[0] == 8  # the tag of ir_version
    if starts_like_a_model and needed_size > store.size:
        return (
            f"{store.name} is cut short: it has {store.size:,} of at least {needed_size:,} bytes. "
            "Download or copy it again"
        )
    for signature, kind in SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return f"{store.name} is not an ONNX model, but {kind}"
    return f"{store.name} is not an ONNX model, or is damaged"

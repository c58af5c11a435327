"""Single operators over many shapes and element types, timed beside onnxruntime."""

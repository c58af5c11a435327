"""Trees, linear models and preprocessing: the domain ai.onnx.ml."""

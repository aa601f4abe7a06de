"""Models as ONNX graphs. Importing `converters` registers ours with `skl2onnx`."""

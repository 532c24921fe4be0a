"""Export of a model to other runtimes: dispatch to registered exporters, and the ONNX exporter."""

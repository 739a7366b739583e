"""Training the actors, and exporting them to ONNX."""

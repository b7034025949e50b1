"""Write a baked model as ONNX graphs, swap their steering, and run them without torch."""

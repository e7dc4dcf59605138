"""The ONNX Runtime backend."""

import os

# Read once, when onnxruntime is imported. Its uploader would report on the user's models, and run beside timed calls.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

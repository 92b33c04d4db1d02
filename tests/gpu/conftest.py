import os

# Before CUDA starts: ranks on streams that shared a hardware queue would wait for each other.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

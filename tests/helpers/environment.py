"""Importing this sets dummy credentials and turns telemetry off, for this process and its children."""

import os

from haizen.host.quiet import disable_telemetry

disable_telemetry()
os.environ |= {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "LANGSMITH_TRACING": "false",
    "HAIZEN_QUICK_TIMING": "1",  # Answers are checked the same. A test that is about timing sets FULL_TIMING.
    # Several test files run at once. PyTorch's threads then spin on each other, six times slower than one.
    "OMP_NUM_THREADS": "1",
    "PIP_COMPILE": "false",  # Compiling is most of an install's time, and a test uses few of the files.
}

"""Faster R-CNN with a Feature Pyramid Network."""

import os

# These libraries call home unless told otherwise, and they read the switch when imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

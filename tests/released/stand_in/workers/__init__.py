"""Shadows the real package, so that a sweep at full budget runs in seconds. Every module in it is `any_stage.py`."""

import importlib.util
import sys
from pathlib import Path


class AnyModule:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if not name.startswith("workers."):
            return None
        return importlib.util.spec_from_file_location(name, Path(__file__).with_name("any_stage.py"))


sys.meta_path.insert(0, AnyModule)

"""Adds drill_runner.py to the agent's package, in any Python that has this folder on its path."""

import os
import sys
from importlib.util import spec_from_file_location


class Finder:
    @staticmethod
    def find_spec(name, *_):
        if name == "edgebench_agent.drill_runner":
            return spec_from_file_location(name, os.path.join(os.path.dirname(__file__), "drill_runner.py"))
        return None


sys.meta_path.append(Finder)

"""Installs the simulated device when a process first imports torch."""

import importlib.util
import sys
from pathlib import Path


class _BeforeTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # a mere look for torch must not use this up
        execute = spec.loader.exec_module

        def execute_on_device(module):
            sys.path.append(str(Path(__file__).parents[2]))
            from simulated import runtime

            execute(module)
            from simulated import stand_ins

            stand_ins.install(runtime.KIND)

        spec.loader.exec_module = execute_on_device
        return spec


sys.meta_path.insert(0, _BeforeTorch())

"""Installs the simulated device when a process first imports torch."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path


class _BeforeTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path, target)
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

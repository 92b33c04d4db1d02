"""What comes before and after the sum, one file a step. docs/patterns.md says how to add one."""

import importlib
import pkgutil

# A step registers itself when its file is imported.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

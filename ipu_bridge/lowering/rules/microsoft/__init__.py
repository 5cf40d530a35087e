"""The operators that ONNX Runtime's optimisers and quantisers write, a module for each family.

Their meaning is that of ONNX Runtime's CPU kernels.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

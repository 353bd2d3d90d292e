"""raydata turns raw training data into replayable PyTorch batches, on Ray."""

import lazy_loader

# `__init__.pyi` lists the public names. Each loads on first use, so that `raydata --help` and
# decoder processes import almost nothing.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

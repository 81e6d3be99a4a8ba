"""Layer 3: base classes, sending, the worker's step, abort delivery and slot processors."""

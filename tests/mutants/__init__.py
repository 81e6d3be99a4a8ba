"""Plants faults in a copy of the product, one at a time, and shows that the tests or the chaos run catch each.

To add one, put a ``Mutant`` in a module of ``faults/``, and run ``python -m tests.mutants NAME``.
"""

"""The faults, in a module for each part of the product. Each module has a list called ``MUTANTS``."""

import importlib
import pkgutil


def all_mutants():
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return [mutant for module in modules for mutant in module.MUTANTS]

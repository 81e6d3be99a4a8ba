"""The upgrade from stored format 1. ``docs/upgrading.rst`` says what it promises."""

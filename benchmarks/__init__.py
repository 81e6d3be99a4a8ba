"""Side-by-side measurements. Run them with ``tox -e bench``, while nothing else runs."""

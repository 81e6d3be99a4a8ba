"""The apps under measurement. Only ``ours`` imports the package."""

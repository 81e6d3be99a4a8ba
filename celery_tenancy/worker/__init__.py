"""The parts of a worker's main process."""

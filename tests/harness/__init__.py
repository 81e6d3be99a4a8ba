"""Real servers and workers on free loopback ports, for the tests, the benchmarks and the demo."""

"""Layer 1: plain values and rules, with no I/O."""

"""Layer 2: the only code that talks to Redis or knows a key's name."""

"""The only code that talks to Redis or knows a key's name."""

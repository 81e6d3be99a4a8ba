"""``Tenancy``, the standalone limiters, metrics and the command line."""

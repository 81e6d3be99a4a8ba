"""All that only the broker backlog needs."""

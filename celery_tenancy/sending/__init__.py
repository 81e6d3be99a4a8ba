"""From a call to a job in the backlog."""

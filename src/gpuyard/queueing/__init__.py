"""How the queue decides, as pure functions that the real scheduler and `replay` both call."""

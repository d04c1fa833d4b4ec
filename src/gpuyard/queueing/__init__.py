"""The queue's order and each user's quotas, as pure functions."""

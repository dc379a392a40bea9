"""Evens out the ranks' loads: by lending experts within a call, and by placing copies."""

"""Parts that every seller needs, for handlers to call."""

"""Who is calling: tokens, JWTs, and how a client learns to log in."""

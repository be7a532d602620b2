"""The ways in which a call reaches the core. A transport frames messages and holds no AdCP rule."""

"""Proposals: plans for a brief and a budget, which a buyer refines, has held and accepts."""

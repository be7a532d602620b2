"""The check with a buyer's governance agent, before money is committed."""

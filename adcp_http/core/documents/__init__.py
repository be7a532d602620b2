"""Documents, and the transactions and holds that guard them."""

"""What a buyer's tests may do, to sandbox accounts only."""

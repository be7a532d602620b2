"""What buyers called and what operators did."""

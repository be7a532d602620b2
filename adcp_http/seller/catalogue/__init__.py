"""What is for sale, and how buyers find it."""

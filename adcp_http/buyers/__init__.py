"""What an operator does with buyers: lets them in, shuts them out, exports and erases them."""

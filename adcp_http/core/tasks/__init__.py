"""Work that is handed off and finished later."""

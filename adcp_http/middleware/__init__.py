"""The guards that every HTTP request passes before a transport sees it."""

"""Protocol doors: each turns bytes into calls on a session."""

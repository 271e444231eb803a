"""Files that semx writes and reads back."""

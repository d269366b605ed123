"""Times every candidate plan on this machine's card, and writes the clear wins to the user's tuning table."""

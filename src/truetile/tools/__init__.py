"""The work behind the commands, and how it is shown."""

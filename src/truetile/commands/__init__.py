"""The commands that `cli` offers."""

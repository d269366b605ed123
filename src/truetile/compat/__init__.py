"""Drop-in replacements for the calls of other libraries."""

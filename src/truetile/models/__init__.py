"""Model families as small descriptions over one decoder."""

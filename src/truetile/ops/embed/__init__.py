"""Reading the rows of an embedding table, in any weight format."""

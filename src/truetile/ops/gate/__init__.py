"""A sigmoid gate on attention's result or on a shared expert's."""

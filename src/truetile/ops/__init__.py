"""One folder an op: `api`, `reference`, `plan`, `kernels` and `cases`."""

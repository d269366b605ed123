"""`python -m truetile`."""

from truetile.cli import main

if __name__ == "__main__":
    main()

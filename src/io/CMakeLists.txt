# The readers.

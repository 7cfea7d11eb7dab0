# The prebuilt CPU back end.

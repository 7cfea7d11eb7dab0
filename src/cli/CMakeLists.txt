# The latentkv command.

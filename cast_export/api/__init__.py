"""One module for each command: validate the arguments, call the lower layers, and return the result."""

"""One call from its arguments to its launches, the torch operators, and the choice of backends."""

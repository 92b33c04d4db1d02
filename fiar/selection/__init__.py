"""The choice among backends: self-test, timing and the routing table."""

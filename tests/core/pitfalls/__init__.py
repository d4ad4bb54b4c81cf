"""The ways in which tensor subclasses are known to break, one kind to a file."""

"""Only for opening pickles: see models.py."""

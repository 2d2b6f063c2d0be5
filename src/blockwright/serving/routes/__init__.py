"""The routes, a file for each protocol. They only translate: `models.py` does the work."""

"""`blockwright bench serve`: `load.py` is the clients, and `measuring.py` what they measure."""

"""Choosing among kernel variants."""

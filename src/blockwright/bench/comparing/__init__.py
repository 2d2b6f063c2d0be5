"""Judging results: against other runs, other machines and absolute limits."""

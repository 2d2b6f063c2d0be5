"""Whole jobs on Hugging Face models."""

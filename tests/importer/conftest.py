from commands import command
from tiny_models import tiny_model

__all__ = ["command", "tiny_model"]

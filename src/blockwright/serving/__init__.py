"""Deploying a program: behind HTTP, or as a C library. Neither needs PyTorch.

Start with `app.py`, which puts the routes behind `admission.py`. There is a file of routes for each
protocol. They all run a `ServedModel` (`models.py`), which batches its clients' work. `server.py`
and `on_ray.py` listen for requests. `c_library/` is apart from all that.
"""

from blockwright.serving.launch import create_app, ray_application
from blockwright.serving.limits import Limits

__all__ = ["Limits", "create_app", "ray_application"]

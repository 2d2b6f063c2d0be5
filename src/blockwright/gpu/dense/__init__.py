"""A dense matrix product for few rows (`gemm.py`), and its tile rule (`tiles.py`)."""

"""The server that users would otherwise write: FastAPI around one library's call.

    python benchmarks/serve_peer.py sentence-transformers/all-MiniLM-L6-v2 --port 8001 [--onnx FILE]
    blockwright bench serve http://127.0.0.1:8001 --model any --clients 32

With --onnx it runs that file in ONNX Runtime, and takes the mean of its states if it gives those.
`--workers` calls run at a time, with `--threads` each. Try a few, and compare with the fastest.
"""

import argparse
import asyncio
import base64
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel


class Request(BaseModel):
    input: str


def load_torch(model, threads):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    return SentenceTransformer(model, device="cpu").encode


def load_onnx(model, file, threads):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session, tokenizer = (
        onnxruntime.InferenceSession(file, options),
        Tokenizer.from_pretrained(model),
    )
    tokenizer.no_padding()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    names = [given.name for given in session.get_inputs()]

    def encode(text):
        tokens = tokenizer.encode(text)
        inputs = {name: np.array([getattr(tokens, fields[name])]) for name in names}
        found = session.run(None, inputs)[0][0]
        vector = found.mean(0) if found.ndim == 2 else found
        return vector / np.linalg.norm(vector)

    return encode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--onnx")
    parser.add_argument("--port", type=int, default=8001)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if options.onnx:
        encode = load_onnx(options.model, options.onnx, options.threads)
    else:
        encode = load_torch(options.model, options.threads)
    app, workers = FastAPI(), ThreadPoolExecutor(options.workers)

    @app.post("/v1/embeddings")
    async def embed(request: Request):
        vector = await asyncio.get_running_loop().run_in_executor(workers, encode, request.input)
        return {"data": [{"index": 0, "embedding": base64.b64encode(vector.tobytes()).decode()}]}

    uvicorn.run(app, host="127.0.0.1", port=options.port, log_level="error")


if __name__ == "__main__":
    main()

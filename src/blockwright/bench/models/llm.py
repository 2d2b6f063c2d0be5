"""A language model's time to its first token and its tokens per second, dense beside sparse."""

import copy
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

from blockwright.bench import gpu_timing, kernel_sampling
from blockwright.bench.job import BenchmarkJob
from blockwright.bench.results import Finding, Problem
from blockwright.bench.sampling import as_result
from blockwright.core.errors import WrongResultError
from blockwright.finishing.trials import relative_error
from blockwright.nn import Linear
from blockwright.nn.hf.loading import ModelLoader
from blockwright.prune.oneshot import sparsify

RANDOM_MODEL: dict[str, Any] = {"n_layer": 6}
"""GPT-2's settings that make it the size of DistilGPT2."""


def _load_model(name: str) -> Any:
    if not name:
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**RANDOM_MODEL))
    loader, model_class = ModelLoader(name), transformers.AutoModelForCausalLM
    # Random weights are as fast as trained ones.
    return loader.load_saved() or loader.load_dense(model_class, dtype="auto", allows_missing=True)


def _make_models(job: BenchmarkJob, device: torch.device) -> dict[str, Any]:
    """The dense one has the sparse one's zeros, so the two must agree."""
    is_cpu, sparse = device.type == "cpu", _load_model(job["model"])
    sparse = sparse.to(device, torch.float32 if is_cpu else torch.bfloat16).eval()
    if not any(isinstance(layer, Linear) for layer in sparse.modules()):
        sparsify(sparse, job["sparsity"], block=(16, 1) if is_cpu else 64, uniform=True)
    dense = copy.deepcopy(sparse)
    for name, layer in list(dense.named_modules()):
        if isinstance(layer, Linear):
            dense.set_submodule(name, layer.to_dense())
    return {"dense": dense, "sparse": sparse}


def _generate(model: Any, prompt: torch.Tensor, count: int) -> None:
    settings = transformers.GenerationConfig(
        do_sample=False, min_new_tokens=count, max_new_tokens=count, pad_token_id=0
    )
    generated = model.generate(prompt, settings, attention_mask=torch.ones_like(prompt))
    gpu_timing.wait_for(prompt.device)
    if generated.shape[1] != prompt.shape[1] + count:
        raise WrongResultError(
            f"the model made {generated.shape[1] - prompt.shape[1]} of {count} tokens"
        )


def run(job: BenchmarkJob) -> Iterator[Finding]:
    transformers.logging.set_verbosity_error()
    device, _ = gpu_timing.select_device(job.device)
    models = _make_models(job, device)
    config = models["dense"].config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or 2**31
    label = Path(job["model"]).name or "random GPT-2"
    for batch, length, count in product(job["batches"], job["inputs"], job["outputs"]):
        stem = f"llm/{label}/{length} in, {count} out"
        if length + count > longest:
            reason, remedy = f"the model takes {longest} tokens", "choose shorter lengths"
            yield Problem(stem, "skipped", reason, remedy, job.device)
            continue
        prompt = torch.randint(config.vocab_size, (batch, length)).to(device)
        with torch.no_grad():
            dense_logits, sparse_logits = (
                model(prompt[:1]).logits.float().cpu().numpy() for model in models.values()
            )
        error = relative_error(sparse_logits, dense_logits)
        if not error <= (1e-3 if device.type == "cpu" else 0.1):
            raise WrongResultError(f"the sparse model's logits are off by {error:.1e}")
        runs = {
            (variant, tokens): partial(_generate, model, prompt, tokens)
            for tokens in (1, count)
            for variant, model in models.items()
        }
        times = kernel_sampling.measure(runs, rounds=job["rounds"], normalised=device.type == "cpu")
        for figure, tokens, work in (
            ("first token", 1, None),
            ("generation", count, batch * count),
        ):
            for variant in models:
                gain = {"gain": times["dense", tokens] / times[variant, tokens], "peer": "dense"}
                yield as_result(
                    f"{stem}/{figure}/{variant}",
                    times[variant, tokens],
                    work,
                    "tokens/s" if work else "s",
                    device=job.device,
                    size=batch,
                    size_unit="at once",
                    facts=gain if variant == "sparse" else {},
                )

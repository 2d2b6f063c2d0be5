"""A model's files, in a folder or at one commit on the hub. A failure never reads as absence."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors


def _causes_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    responses = (getattr(cause, "response", None) for cause in _causes_of(error))
    return next((int(reply.status_code) for reply in responses if reply is not None), None)


def describe_hub_error(error: BaseException) -> str | None:
    """What went wrong at the hub and what to do, or None if the hub had no part in it."""
    for cause in _causes_of(error):
        if isinstance(cause, errors.GatedRepoError):
            hint = " ".join((cause.server_message or "").split()).rstrip(".")
            return (
                f"it is gated{f' ({hint})' if hint else ''}; ask for access on its page at the "
                "hub, and log in with `hf auth login` or HF_TOKEN"
            )
        if isinstance(cause, errors.RevisionNotFoundError):
            return "the hub has no such --revision of it; give a branch, a tag or a commit"
        if isinstance(cause, errors.HFValidationError):
            return "give the name of a model on the Hugging Face hub, or a folder"
        if isinstance(cause, errors.RepositoryNotFoundError):
            return (
                "it is neither a folder nor a model on the Hugging Face hub; if it is private, "
                "log in with `hf auth login` or HF_TOKEN"
            )
    if (status := _status_of(error)) not in (None, 404):
        return f"the hub answered with status {status}; try again later"
    return None


class HubFiles:
    """All come from the commit at which `revision` stands when this is made."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self.find = name, cache(self._find)
        if (config := self._download("config.json", revision, None)) is None:
            raise ValueError(
                "the Hugging Face hub has no config.json for it"
                + f" at {revision!r}" * bool(revision)
                + "; give the name of a model on the hub, or a folder"
            )
        self._snapshot, self.commit = config.parent, config.parent.name

    def _find(self, file: str) -> Path | None:
        """None only if the hub has said, now or earlier, that the commit has no such file."""
        known = huggingface_hub.try_to_load_from_cache(self._name, file, revision=self.commit)
        if known is None:
            return self._download(file, self.commit, self._snapshot)
        return Path(known) if isinstance(known, str) else None

    def _download(self, file: str, revision: str | None, snapshot: Path | None) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(self._name, file, revision=revision))
        except Exception as error:  # its HTTP client's errors have no common base
            cause = describe_hub_error(error)
            if cause is None and _status_of(error) == 404:
                return None
            if cause is None and isinstance(error, errors.LocalEntryNotFoundError):
                cause = "the hub is out of reach, and the cache does not know the file; connect"
                cause += f", or give the folder {snapshot} if it is whole" if snapshot else " first"
            raise ValueError(f"asking for its {file} failed: {cause or error}") from error

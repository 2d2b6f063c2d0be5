"""Beam search, step for step as transformers does it. Beams share the pages of their past."""

from collections.abc import Callable, Mapping

import numpy as np

from blockwright.runtime.generating.choosing import Sampler, TokenRules, log_softmax
from blockwright.runtime.generating.decoding import Decoding, Forker
from blockwright.runtime.generating.page_masks import PageMask
from blockwright.runtime.generating.stepper import TokenSequence


class BeamSearch(Decoding):
    """Its tokens all come at the end."""

    def __init__(
        self,
        prompt: list[int],
        rules: TokenRules,
        on_token: Callable[[int], bool],
        source: Mapping[str, np.ndarray] | None,
        mask: PageMask | None,
    ) -> None:
        super().__init__(prompt, rules, Sampler(), on_token, source, mask)
        self.width, self._scores = rules.settings.num_beams, [0.0]
        self._finished: list[tuple[float, list[int]]] = []

    def _find_candidates(self) -> list[tuple[float, int, int]]:
        """Each one's score, beam and token, best first. Enough are left if all that can end do."""
        rows = (
            self.rules.apply(log_softmax(sequence.logits[0]), sequence.tokens) + np.float32(score)  # type: ignore[index]
            for sequence, score in zip(self.sequences, self._scores, strict=True)
        )
        scores = np.stack(list(rows))
        flat, ends = scores.ravel(), len(self.rules.settings.eos_token_id)
        count = min(max(2, 1 + ends) * self.width, len(flat))
        best = np.sort(np.argpartition(flat, -count)[-count:])
        best = best[np.argsort(-flat[best], kind="stable")].tolist()
        return [(flat[at], *divmod(at, scores.shape[1])) for at in best if flat[at] > -np.inf]

    def _can_improve(self, length: int) -> bool:
        settings = self.rules.settings
        if len(self._finished) < self.width or not self.sequences:
            return bool(self.sequences)
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self.rules.most_new
        best = self._scores[0] / length**settings.length_penalty
        return settings.early_stopping is not True and bool(best > self._finished[-1][0])

    def advance(self, forker: Forker) -> None:
        rules, old, candidates = self.rules, self.sequences, self._find_candidates()
        length = len(old[0].tokens) + 1 - rules.prompt_length
        beams, scores = list[TokenSequence](), list[float]()
        for rank, (score, beam, token) in enumerate(candidates):
            if token in rules.settings.eos_token_id or length == rules.most_new:
                tokens = [*old[beam].tokens[rules.prompt_length :], token]
                ending = score / length**rules.settings.length_penalty, tokens
                self._finished += [ending] * (rank < self.width)
            elif len(beams) < self.width:
                beams.append(forker.fork(old[beam]))
                beams[-1].tokens.append(token)
                scores.append(score)
        self.sequences, self._scores = beams, scores
        for sequence in old:
            forker.drop(sequence)
        self._finished = sorted(self._finished, key=lambda pair: -pair[0])[: self.width]
        if not self._can_improve(length):
            if not self._finished:
                raise ValueError("the model's settings rule out every token")
            for token in self._finished[0][1]:
                if not self.finish_reason:
                    self._emit(token)

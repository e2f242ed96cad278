"""Speculative decoding, as a source of logits for the loop that chooses one token at a time.

While the loop chooses the draft's tokens, their logits are already there. So processors, criteria
and streamers see just what they would without drafts.
"""

from __future__ import annotations

from torch import Tensor

from fewbits.hf._generation.drafters import Drafter
from fewbits.hf._generation.sampling import Check, Draft
from fewbits.hf._generation.session import Session

_WIDTHS = (4, 8, 16)  # rows of a step, besides the most that a drafter fills


class Speculation:
    def __init__(self, session: Session, drafter: Drafter, prompt: Tensor, limit: int) -> None:
        self._session, self._drafter, self._limit = session, drafter, limit
        self._tokens: list[int] = prompt[0].tolist()
        self._drafts: list[Draft] = []
        self._logits: Tensor | None = None  # after the last token, and after each of the drafts
        self._accepted = 0
        self._counts = session.drafts = [0, 0]

    @property
    def proposal(self) -> Draft | None:
        """For the token that is being chosen."""
        return self._drafts[self._accepted] if self._accepted < len(self._drafts) else None

    @property
    def check(self) -> Check | None:
        return None if self._logits is None else Check(self._logits, self._accepted, self.proposal)

    def rests(self) -> bool:
        """Whether the next step will be an ordinary one, whichever token is chosen."""
        if self._logits is not None:
            return False
        return bool(self._session.draft_refusal) or self._drafter.rests(self._tokens)

    def note(self, token: int) -> None:
        self._tokens.append(token)

    def advance(self, ids: Tensor) -> Tensor:
        """The next logits."""
        session, drafter, tokens = self._session, self._drafter, self._tokens
        if self._logits is not None:
            if self.proposal and self.proposal.token == tokens[-1] and session.accept():
                self._accepted += 1
                self._counts[1] += 1
                return self._logits[self._accepted, None]
            drafter.learn(ids, self._logits[: len(self._drafts) + 1], self._accepted)
        self._drafts, self._logits, self._accepted = [], None, 0
        room = min(self._limit - len(tokens), session.most_rows())
        widths = [rows for rows in self._widths() if rows <= room]
        drafts = drafter.draft(ids, tokens, widths[-1] - 1) if widths else []
        session.draft_refusal = session.draft_refusal or drafter.refusal
        if drafts:
            rows = next(rows for rows in widths if rows > len(drafts))
            self._logits = session.verify([tokens[-1], *(each.token for each in drafts)], rows)
        if self._logits is None:
            return session.advance(ids)
        self._drafts = drafts
        self._counts[0] += len(drafts)
        return self._logits[:1]

    def _widths(self) -> list[int]:
        most = self._drafter.most + 1
        return [rows for rows in _WIDTHS if 2 * rows <= most] + [most]

    def close(self) -> None:
        self._drafter.close()

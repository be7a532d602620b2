"""Has a policy's verifier test what a creative declares about its source."""

import time

from adcp_http import Context, Json, ask_verifier
from adcp_http.seller.creatives import policy
from adcp_http.seller.creatives.library import Creative

LEAST_CONFIDENCE = 0.9
MOST_QUESTIONS = 20
SECONDS_FOR_QUESTIONS = 30

_MADE_WITH_AI = (
    "trained_algorithmic_media", "composite_with_trained_algorithmic_media", "composite_synthetic",
)  # fmt: skip


class Verifying:
    """One request's questions. After one goes unanswered, or past its limits, it asks no more."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._left = ctx, MOST_QUESTIONS
        self._until = time.monotonic() + SECONDS_FOR_QUESTIONS

    async def clears(self, creative: Creative, verifier: Json, field: str) -> bool:
        """False if a person should look. Raises if the verifier contradicts the buyer."""
        claims = policy.source_types(creative.given, field)
        if not claims:
            return True
        if self._left == 0 or time.monotonic() > self._until:
            return False
        finding = await ask_verifier(self._ctx, verifier, creative.given)
        if finding is None:
            self._left = 0
            return False
        self._left -= 1
        creative.audit_observations = finding.audit_observations or None
        if finding.value is False or any(each in _MADE_WITH_AI for each in claims.values()):
            return not finding.audit_observations
        if finding.value is not True or finding.confidence < LEAST_CONFIDENCE:
            return False
        place, claimed = next(iter(claims.items()))
        raise policy.Breach(
            "PROVENANCE_CLAIM_CONTRADICTED",
            "The seller's verifier finds that the creative was made with AI: declare that",
            field=place,
            details={
                "agent_url": verifier["agent_url"],
                "feature_id": verifier["feature_id"],
                "claimed_value": claimed,
                "observed_value": True,
                "confidence": finding.confidence,
            },
        )

"""What a count of agreeing samples says about inputs that nobody has seen."""

import math


def lower_bound(agreed: int, judged: int) -> float:
    """Returns the lower end of Wilson's one-sided 95% interval for the agreement."""
    if not judged:
        return 0
    z, share = 1.645, agreed / judged
    spread = z * math.sqrt(share * (1 - share) / judged + z * z / (4 * judged * judged))
    return (share + z * z / (2 * judged) - spread) / (1 + z * z / judged)

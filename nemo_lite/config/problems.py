"""pydantic's findings as one sentence that names the key."""

from pydantic import ValidationError


def bad_value_message(error: ValidationError, prefix: str = "") -> str:
    """Describes the first value that was refused."""
    first = error.errors()[0]
    # A key has at most two parts. What follows them is a place in its value, or the member of a union.
    location = first["loc"][:2]
    reasons = [
        problem["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
        for problem in error.errors()
        if problem["loc"][:2] == location
    ]
    key = prefix + ".".join(str(part) for part in location)
    return f"{key} cannot be {first['input']!r}: it should be {', or '.join(dict.fromkeys(reasons))}."

"""The Hugging Face hub's errors, as plain messages."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors

from nemo_lite.support.errors import NemoLiteError


@contextmanager
def plain_hub_errors(key: str, name: str) -> Iterator[None]:
    """`name` is the model or the data set that the config key `key` asks for."""
    try:
        yield
    except errors.GatedRepoError:
        raise NemoLiteError(
            f"{key}: {name} is gated. Accept its terms on its page, then run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise NemoLiteError(f"{key}: the hub has {name}, but not the revision that is asked for.") from None
    except errors.HFValidationError:
        raise NemoLiteError(f"{key}: the folder {name} does not exist.") from None
    except (OSError, errors.HfHubHTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise NemoLiteError(
            f"{key}: {name} is no local file or folder, and the hub did not serve it. "
            f"If it is private, run `hf auth login`. ({reason})"
        ) from None

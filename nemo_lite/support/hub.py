"""The Hugging Face hub's errors, as plain messages."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, errors

from nemo_lite.support.errors import NemoLiteError

OFFLINE_ADVICE = "HF_HUB_OFFLINE is set: unset it for one run, on a machine that reaches the hub."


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
        if constants.HF_HUB_OFFLINE:
            raise NemoLiteError(
                f"{key}: {name} is no local file or folder, and is not in the hub's cache. {OFFLINE_ADVICE}"
            ) from None
        reason = str(error).strip().partition("\n")[0]
        raise NemoLiteError(
            f"{key}: {name} is no local file or folder, and the hub did not serve it. "
            f"If it is private, run `hf auth login`. ({reason})"
        ) from None

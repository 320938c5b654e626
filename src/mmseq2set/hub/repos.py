"""Creates Hub repos, checks their visibility, and commits to them."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitInfo, CommitOperation, CommitOperationAdd, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.repocard import REGEX_YAML_BLOCK
from huggingface_hub.utils import parse_ratelimit_headers, validate_repo_id

logger = logging.getLogger(__name__)

Token = str | bool | None

MAX_COMMIT_ATTEMPTS = 8
INITIAL_RETRY_SECONDS = 2.0

_STATUS_MESSAGES: dict[int | None, str] = {
    HTTPStatus.UNAUTHORIZED: "the Hub does not accept the token. Run `hf auth login` again",
    HTTPStatus.FORBIDDEN: "the token may not write there. Check the owner's name, and that the token has write access",
    HTTPStatus.TOO_MANY_REQUESTS: "the Hub's rate limit is exceeded. Try again later",
}


def create_writable_repo(
    repo_id: str,
    *,
    private: bool = True,
    allow_public: bool = False,
    token: Token = None,
    repo_type: str = "model",
    create_pr: bool = False,
) -> str:
    """Create a repo unless it exists, and check that the token may write to it. Nothing is uploaded.

    Args:
        repo_id: NAME or OWNER/NAME.
        private: The visibility of a new repo. If true, an existing public repo is an error.
        allow_public: Whether to accept an existing public repo although `private` is true.
        token: A Hub token, or None for the stored one.
        repo_type: "model" or "dataset".
        create_pr: Whether the right to open a pull request is enough.

    Returns:
        The repo's id with its owner.

    Raises:
        ValueError: If `repo_id` is invalid, there is no token, or the repo is public against `private`.
        OSError: If the Hub cannot be reached or rejects the token.
    """
    try:
        validate_repo_id(repo_id)
    except ValueError:
        raise ValueError(
            f"{repo_id!r} cannot name a Hub repo. Use NAME or OWNER/NAME, of letters, digits, '-', '_' and '.'."
        ) from None
    if not (isinstance(token, str) and token) and not get_token():
        raise ValueError("Pushing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(token=token)
    with translate_hub_errors(repo_id, "Nothing was uploaded."):
        repo_id = api.create_repo(repo_id, private=private, repo_type=repo_type, exist_ok=True).repo_id
        # `create_repo` accepts a read-only token if the repo exists. This request needs write access.
        operation = CommitOperationAdd("README.md", b"\n")
        api.preupload_lfs_files(repo_id, [operation], repo_type=repo_type, create_pr=create_pr)
        is_private = api.repo_info(repo_id, repo_type=repo_type).private
    if private and not is_private and not allow_public:
        raise ValueError(
            f"{repo_id} exists and is public, so nothing was uploaded. Choose another name, or publish there with "
            "--public (`private=False`; in training, `--hub_private_repo false`)."
        )
    if is_private and not private:
        logger.warning("%s exists and stays private. Change its visibility in its settings on the Hub.", repo_id)
    return repo_id


@contextmanager
def download_repo_files(
    api: HfApi, repo_id: str, patterns: Sequence[str], *, repo_type: str, revision: str | None = None
) -> Iterator[tuple[set[str], Path]]:
    """Yield the names of all files in a repo, and a temporary directory with those that match `patterns`."""
    with TemporaryDirectory() as directory:
        with translate_hub_errors(repo_id, "Nothing was uploaded."):
            info = api.repo_info(repo_id, repo_type=repo_type, revision=revision)
            repo_files = {file.rfilename for file in getattr(info, "siblings", None) or ()}
            for name in select_top_level_files(repo_files, patterns):
                api.hf_hub_download(repo_id, name, repo_type=repo_type, revision=info.sha, local_dir=directory)
        yield repo_files, Path(directory)


def select_top_level_files(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Return the `names` that are in no subdirectory and match one of the shell-style `patterns`."""
    return [name for name in names if "/" not in name and any(fnmatchcase(name, pattern) for pattern in patterns)]


def read_card_text(path: Path) -> str:
    """Return a card without its front matter, or "" if it is missing. The Hub's web form creates cards without text."""
    return REGEX_YAML_BLOCK.sub("", path.read_text("utf-8-sig", "replace")).strip() if path.is_file() else ""


def create_commit(
    api: HfApi,
    repo_id: str,
    operations: Sequence[CommitOperation],
    *,
    message: str,
    description: str | None = None,
    repo_type: str = "model",
    revision: str | None = None,
    create_pr: bool = False,
) -> CommitInfo:
    """Call `HfApi.create_commit`, and retry after a 429. The client retries the uploads, but not the commit itself."""
    attempt = 1
    while True:
        try:
            return api.create_commit(
                repo_id,
                operations,
                commit_message=message,
                commit_description=description,
                repo_type=repo_type,
                revision=revision,
                create_pr=create_pr,
            )
        except HfHubHTTPError as error:
            if error.response.status_code != HTTPStatus.TOO_MANY_REQUESTS or attempt == MAX_COMMIT_ATTEMPTS:
                raise
            delay = _get_retry_delay(error, attempt)
        logger.warning("The Hub's rate limit is exceeded. Retrying in %.0f seconds.", delay)
        time.sleep(delay)
        attempt += 1


@contextmanager
def translate_hub_errors(repo_id: str, outcome: str) -> Iterator[None]:
    """Raise any exception of the block as an `OSError` that names `repo_id` and the cause, and ends with `outcome`."""
    try:
        yield
    except Exception as error:  # the client does not wrap the errors of its HTTP and Xet libraries
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        cause = _STATUS_MESSAGES.get(status) or str(error).strip().rstrip(".") or type(error).__name__
        raise OSError(f"Cannot push to {repo_id}: {cause}. {outcome}") from error


def _get_retry_delay(error: HfHubHTTPError, attempt: int) -> float:
    headers = error.response.headers
    rate_limit = parse_ratelimit_headers(headers)
    if rate_limit and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds
    if headers.get("Retry-After", "").isdecimal():
        return int(headers["Retry-After"])
    return INITIAL_RETRY_SECONDS * 2 ** (attempt - 1)

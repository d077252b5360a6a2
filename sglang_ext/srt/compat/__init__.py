"""All that we take from SGLang, and all that differs between its releases.

The rest of the package imports `api`. This module imports no SGLang, so it is safe under any.
"""

from importlib.metadata import PackageNotFoundError, version

RELEASES = ("0.5.23", "1.0.1")


def installed() -> str | None:
    try:
        return version("sglang").partition("+")[0]
    except PackageNotFoundError:
        return None


def mismatch() -> str | None:
    """Why the plugin cannot run on the SGLang that is installed, if it cannot."""
    if (found := installed()) in RELEASES:
        return None
    return (
        f"sglang-ext needs SGLang {' or '.join(RELEASES)}, and {found or 'none'} is installed. "
        f"Run `pip install sglang=={RELEASES[-1]}`, or use a server that has one."
    )


def require() -> None:
    if problem := mismatch():
        raise RuntimeError(problem)

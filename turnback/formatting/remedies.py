"""The remedies of a conflict that are flags of the restore commands."""

PURPOSES_BY_FLAG_REMEDY = frozendict(
    merge="To keep both sides' edits",
    force="To overwrite (that can be reversed too)",
    keep_git="To leave the repository as it is",
)


def format_remedy_flag(remedy: str) -> str:
    """Return the flag of `remedy`, a key of PURPOSES_BY_FLAG_REMEDY."""
    return "--" + remedy.replace("_", "-")

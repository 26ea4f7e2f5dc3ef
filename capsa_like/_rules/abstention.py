from .selection import AbstentionRule  # noqa: F401 RENAMED

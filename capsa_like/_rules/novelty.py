from .selection import NoveltyRule  # noqa: F401 RENAMED

from .comparison import Report  # noqa: F401 RENAMED

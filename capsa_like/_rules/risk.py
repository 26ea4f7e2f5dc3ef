from .conformal import RiskRule  # noqa: F401 RENAMED

"""A fitted wrapper in other code: in its model's place, and as an exported program."""

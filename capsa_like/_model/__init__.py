"""All contact with the user's module and data."""

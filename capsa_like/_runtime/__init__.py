"""What any part may need: size budgets, randomness, ranks, files, stored state, and torch's private API."""

"""What any part may need: budgets, seeds, ranks, files, the registry, and the private names of torch."""

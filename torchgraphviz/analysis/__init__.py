"""Graph to results: coverage, checks, cost and differences."""

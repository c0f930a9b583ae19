"""One reader per source. Each reports ops, arguments and annotations, and interprets nothing."""

"""From many generics to few dispatches. Internal."""

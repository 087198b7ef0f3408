"""Memory and time estimates, and the search for the best layout."""

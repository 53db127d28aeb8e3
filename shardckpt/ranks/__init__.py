"""How the ranks of one call talk to each other."""

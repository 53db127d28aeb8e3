"""One module for each framework, with its private attributes. `questions` asks them all in neutral terms."""

"""One module for each format that can be read. `detect` picks among them, and each gives a Source."""

"""One module for each format that can be exported. `output` puts their files in place."""

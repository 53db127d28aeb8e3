"""What a conversion can change between reading and writing."""

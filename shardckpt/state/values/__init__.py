"""Values that the codec holds under a tag: `leaves` of torch and NumPy, and ordinary `objects`."""

"""Every file operation, behind one small interface."""

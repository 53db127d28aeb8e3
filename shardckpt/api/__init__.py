"""The public calls. Each checks its arguments, and hands the work and the session to the layers below."""

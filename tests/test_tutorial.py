"""The tutorial runs to its end."""

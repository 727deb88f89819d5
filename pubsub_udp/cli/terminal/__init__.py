"""This package holds the interactive publisher and subscriber."""

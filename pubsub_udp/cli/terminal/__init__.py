"""The interactive publisher and subscriber."""

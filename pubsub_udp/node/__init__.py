"""Puts a broker together from its core, its front ends and its cluster."""

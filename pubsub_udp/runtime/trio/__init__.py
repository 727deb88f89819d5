"""These modules run the client and the broker on trio."""

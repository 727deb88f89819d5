"""Reliable connections over datagrams. Datagrams and the time go in; datagrams and a deadline come out."""

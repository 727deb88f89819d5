"""The command line has one thin module for each verb."""

"""Presents the JSON document to people and to other tools, as findings, tables, HTML and Parquet."""

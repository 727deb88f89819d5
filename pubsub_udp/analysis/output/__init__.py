"""The JSON document for people and for other tools: findings, tables, HTML and Parquet."""

"""Turns files into tables and tables into files. `table.open_table` chooses the reader of each format."""

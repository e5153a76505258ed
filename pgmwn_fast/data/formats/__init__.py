"""One reader for each file format. `table.open_table` chooses among them."""

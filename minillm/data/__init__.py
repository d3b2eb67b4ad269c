"""Reading data: files, tables, splits, the token store and training batches."""

"""The segments of a table with storage="disk", and the records that refer to them."""

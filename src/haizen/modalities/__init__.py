"""The kinds of data that models take and give, and the conversions between them."""

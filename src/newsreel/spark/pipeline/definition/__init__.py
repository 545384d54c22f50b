"""What a pipeline's file says: its tables, and the SQL or Python that computes them."""

"""Which partition a row belongs to: by its table's rule, or else by a key and a mapping."""

"""What commands share: options, help and output."""

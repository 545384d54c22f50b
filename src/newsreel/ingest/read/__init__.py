"""From files to blocks of rows that have no types yet."""

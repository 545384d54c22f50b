"""Which of a journal's frames are committed records, and their numbers and times."""

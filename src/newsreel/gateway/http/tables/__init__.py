"""Tables over HTTP: rows go in and come out as JSON, whatever the table's framing."""

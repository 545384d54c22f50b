"""How a call arrives: as gRPC over HTTP/2, or as JSON over HTTP."""

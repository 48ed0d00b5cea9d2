"""An HTTP server with UDPipe's REST API."""

"""An ASGI or WSGI application as a subject, with the server and the client that drive it."""

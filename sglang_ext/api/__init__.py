"""What a server and its clients agree on. A client must load without pydantic."""

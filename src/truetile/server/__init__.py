"""An HTTP server with the completion and chat endpoints of OpenAI's API."""

"""OpenAI's API for completions and chats, in front of the served generators."""

"""The client for OpenAI-compatible servers, with its options and its reply cache."""

"""A model server under load, behind the OpenAI API."""

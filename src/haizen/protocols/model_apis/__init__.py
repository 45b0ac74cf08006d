"""What the APIs of OpenAI, Cohere and Hugging Face share."""

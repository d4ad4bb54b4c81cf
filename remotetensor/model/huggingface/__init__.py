"""The way in and out of Hugging Face. transformers is imported when it is first needed."""

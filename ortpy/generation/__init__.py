"""Text generation: Decoder, its sequences, sampling, and a folder's tokenizer and template."""

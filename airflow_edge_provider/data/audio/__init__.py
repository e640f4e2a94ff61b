"""Audio clips: decoding, features, transcripts, and the vocabulary of a speech recognizer."""

"""Readers of speech corpus formats: LibriSpeech, Kaldi, Lhotse, Common Voice and ELAN."""

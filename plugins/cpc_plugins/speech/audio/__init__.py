"""Audio decoding: files through libsndfile or FFmpeg, and in-memory arrays."""

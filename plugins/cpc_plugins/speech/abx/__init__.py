"""ZeroSpeech's ABX phone discrimination task.

A and X are tokens of the same phone, and B is a token of another phone in the same context. A
triple is an error if the features of X are closer to those of B than to those of A.
"""

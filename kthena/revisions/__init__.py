"""Revisions: their stored form, when two are equal, their history, and taking over upstream's."""

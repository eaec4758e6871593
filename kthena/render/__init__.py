"""From a revision and a chain to pods and the objects around them, and what makes two revisions the same."""

"""The plugins that ship with Kthena. They use only its public API, and load through entry points."""

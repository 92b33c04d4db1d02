"""Launchers, the store and topology: how ranks find each other and agree."""

"""Launchers, votes and topology: how ranks find each other and agree."""

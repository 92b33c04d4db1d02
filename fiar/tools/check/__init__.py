"""`fiar check`, `doctor` and `report`: whether these machines give right answers."""

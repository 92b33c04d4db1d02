"""fiar's calls as torch.library operators, for compiled graphs. Eager calls do not use them."""

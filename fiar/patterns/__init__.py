"""What comes before and after the sum, one file a step. The quantisers are in fiar/quant.py."""

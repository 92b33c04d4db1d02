"""What comes before and after the sum. The quantisers are in fiar/quant.py."""

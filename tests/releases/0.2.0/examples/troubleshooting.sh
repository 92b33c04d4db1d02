fiar doctor --nproc 2

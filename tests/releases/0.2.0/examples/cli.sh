fiar capacity --tp 4 8 --hidden 4096 7168 --allocation 2MiB --csv

fiar check --nproc 2 --dtype bf16 --max-workspace 2MiB

fiar bench --nproc 2 --tokens 1 8 56 --plot times.png

fiar bench --nproc 2 --tokens 1 8 64 --repeats 5 --save-profile profile.json

fiar report --nproc 2 --soak 1 --hidden 512 --plot times.png report.json

FIAR_CACHE_DIR=kernels fiar build --tp 8 --capability 10.0 --dtype bf16 --pattern nvfp4

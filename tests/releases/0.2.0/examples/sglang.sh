mkdir model && echo '{"hidden_size": 7168, "dtype": "bfloat16"}' >model/config.json
fiar plan --gpu b200 -- python -m sglang.launch_server --model-path ./model --tp 8

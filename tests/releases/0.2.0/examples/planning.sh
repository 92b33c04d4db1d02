mkdir -p target eagle3
echo '{"hidden_size": 4096, "dtype": "bfloat16"}' > target/config.json
echo '{"hidden_size": 7168, "speculators_model_type": "eagle3"}' > eagle3/config.json
fiar plan -- vllm serve target -tp 8 --max-num-seqs 256 -sc '{"model": "eagle3", "num_speculative_tokens": 3}'

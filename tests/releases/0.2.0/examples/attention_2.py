from fiar.attention import Batch, Dispatcher

dispatcher = Dispatcher(max_num_seqs=256, num_speculative_tokens=5, capability="9.0")

# 5 requests, 30 tokens, and 6 tokens in the longest request
batch = dispatcher.dispatch(5, 30, 6)
assert batch == Batch(tokens=36, requests=6, uniform=True, mode="FULL")

# Data parallelism: gather each rank's three numbers, and every rank gets the same list.
assert dispatcher.agree([(5, 30, 6), (2, 45, 39)]) == [
    Batch(tokens=48, requests=5, uniform=False, mode="PIECEWISE"),
    Batch(tokens=48, requests=2, uniform=False, mode="PIECEWISE"),
]

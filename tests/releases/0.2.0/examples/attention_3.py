import torch

from fiar.attention import Batch, fill_padded_rows

starts, slots = torch.tensor([0, 2, 4, 9, 9]), torch.tensor([16, 17, 48, 49, 9, 9, 9, 9])
fill_padded_rows(Batch(8, 4, True, "FULL"), 2, 4, query_start_loc=starts, slot_mapping=slots)
assert starts.tolist() == [0, 2, 4, 4, 4]
assert slots.tolist() == [16, 17, 48, 49, -1, -1, -1, -1]
